/* The ops of recurrent layers. Errors and option structs work as in pliant.h. */
#ifndef PLIANT_RECURRENT_H
#define PLIANT_RECURRENT_H

#include "pliant.h"

#ifdef __cplusplus
extern "C" {
#endif

#ifdef __cplusplus
}
#endif
#endif
