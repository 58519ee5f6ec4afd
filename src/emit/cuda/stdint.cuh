/* NVRTC has no standard headers. This file defines what scalar.h needs from them and from GCC's
 * built-ins. */
#ifndef PLIANT_CUDA_STDINT_CUH
#define PLIANT_CUDA_STDINT_CUH

typedef signed char int8_t;
typedef unsigned char uint8_t;
typedef short int16_t;
typedef unsigned short uint16_t;
typedef int int32_t;
typedef unsigned int uint32_t;
typedef long long int64_t;
typedef unsigned long long uint64_t;

#define INT32_MAX 2147483647
#define INT32_MIN (-INT32_MAX - 1)
#define INT64_MAX 9223372036854775807LL
#define INT64_MIN (-INT64_MAX - 1)

#ifdef __CUDACC_RTC__
#define __builtin_fmod fmod
#define __builtin_rint rint
#define __builtin_copysign copysign
#define __builtin_copysignf copysignf
#define __builtin_fabsf fabsf
#define __builtin_inff() __int_as_float(0x7f800000)
#define __builtin_nanf(text) __int_as_float(0x7fc00000)
#endif

#endif
