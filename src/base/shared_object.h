/* dlopen for a library that is in memory. */
#ifndef PLIANT_BASE_SHARED_OBJECT_H
#define PLIANT_BASE_SHARED_OBJECT_H

#include "pliant.h"

pli_status shared_object_load(const char *bytes, size_t length, void **library);

#endif
