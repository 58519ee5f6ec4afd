/* The rows of KERNEL_OPS for recurrent layers, with their operands, attributes and results. */
#ifndef PLIANT_KERNELS_RECURRENT_OPS_H
#define PLIANT_KERNELS_RECURRENT_OPS_H

#define RECURRENT_OPS(X)

#endif
