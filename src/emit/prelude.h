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
#define cbrt(x) FROM_LIBM(cbrt, x)
#define lgamma(x) lgamma_r(x, &(int){0})
#define atan2(y, x) BY_TYPE(x, __builtin_atan2f(y, x), __builtin_atan2(y, x))
#define pow(x, y) BY_TYPE(x, __builtin_powf(x, y), __builtin_pow(x, y))
#define exp(x) VECTORISED(exp, x)
#define log(x) VECTORISED(log, x)
#define tanh(x) VECTORISED(tanh, x)
#define erf(x) VECTORISED(erf, x)
#define erfc(x) VECTORISED(erfc, x)
#define log1p(x) VECTORISED(log1p, x)

double lgamma_r(double x, int *sign);

/* erfc(a) = exp(-a^2) (1 - s) (1 + s p(s)), where s = a / (a + 2), and p is a minimax fit up to
 * 10.5, from which erfc is 0. What rounding a^2 loses is put back, as exp would magnify it. */
SCALAR float erfc_f32(float x) {
    float a = __builtin_fabsf(x);
    a = a > 10.5F ? 10.5F : a;
    float t = 2.0F / (a + 2.0F), s = 0.5F * a * t, square = a * a;
    float p = mul_add(s, -5.8618065e-2F, 0.186282203F);
    p = mul_add(s, p, -0.146486104F);
    p = mul_add(s, p, -2.52293367e-2F);
    p = mul_add(s, p, -0.117987171F);
    p = mul_add(s, p, 0.214613438F);
    p = mul_add(s, p, 0.486264467F);
    p = mul_add(s, p, -1.25675261F);
    float factor = t * mul_add(s, p, 1.0F);
    float result = exp_f32(-square) * mul_add(mul_add(-a, a, square), factor, factor);
    return x < 0 ? 2.0F - result : result;
}

/* For 0 <= x <= 1. The second term puts back what rounding 1 + x lost. */
SCALAR float log1p_f32(float x) {
    float sum = 1.0F + x;
    return log_f32(sum) + (x - (sum - 1.0F)) / sum;
}
