/* AddressSanitizer's poisoning macros, which mark the ends of blocks that are cut from larger ones.
 * In other builds they do nothing. */
#ifndef PLIANT_BASE_POISON_H
#define PLIANT_BASE_POISON_H

#if defined(__SANITIZE_ADDRESS__)
#define POISONING 1
#elif defined(__has_feature)
#if __has_feature(address_sanitizer)
#define POISONING 1
#endif
#endif

#ifdef POISONING
#include <sanitizer/asan_interface.h>
#else
#define POISONING 0
#define ASAN_POISON_MEMORY_REGION(start, bytes) ((void)0)
#define ASAN_UNPOISON_MEMORY_REGION(start, bytes) ((void)0)
#endif

#endif
