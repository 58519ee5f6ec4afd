/* Generated C starts with scalar.h, kernel_call.h and this file, which defines the maths functions
 * of the op table for f32 and f64. <math.h> would take too long to compile. */
#define BY_TYPE(x, for_f32, for_f64) _Generic((x), float : (for_f32), default : (for_f64))
#define FROM_LIBM(name, x) BY_TYPE(x, __builtin_##name##f(x), __builtin_##name(x))
#define VECTORISED(name, x) BY_TYPE(x, name##_f32(x), __builtin_##name(x))

#define fabs(x) FROM_LIBM(fabs, x)
#define floor(x) FROM_LIBM(floor, x)
#define ceil(x) FROM_LIBM(ceil, x)
#define rint(x) FROM_LIBM(rint, x)
#define sqrt(x) FROM_LIBM(sqrt, x)
#define sin(x) FROM_LIBM(sin, x)
#define cos(x) FROM_LIBM(cos, x)
#define pow(x, y) BY_TYPE(x, __builtin_powf(x, y), __builtin_pow(x, y))
#define exp(x) VECTORISED(exp, x)
#define log(x) VECTORISED(log, x)
#define tanh(x) VECTORISED(tanh, x)
#define erf(x) VECTORISED(erf, x)
