// Stands in for thrust/complex.h where no complex number is used. Nothing is defined, so a use cannot link.
#include <cfloat>
#include <cmath>
#include <complex>
#include <sstream>

namespace thrust {

template <class T>
struct complex {
  __host__ __device__ complex(T, T);
  __host__ __device__ T real() const;
  __host__ __device__ T imag() const;
};

#define KERNELVET_DECLARE(name) \
  template <class T>            \
  __host__ __device__ complex<T> name(const complex<T>&);
KERNELVET_DECLARE(exp) KERNELVET_DECLARE(log) KERNELVET_DECLARE(log10) KERNELVET_DECLARE(sqrt)
KERNELVET_DECLARE(sin) KERNELVET_DECLARE(cos) KERNELVET_DECLARE(tan)
KERNELVET_DECLARE(asin) KERNELVET_DECLARE(acos) KERNELVET_DECLARE(atan)
KERNELVET_DECLARE(sinh) KERNELVET_DECLARE(cosh) KERNELVET_DECLARE(tanh)
KERNELVET_DECLARE(asinh) KERNELVET_DECLARE(acosh) KERNELVET_DECLARE(atanh)
#undef KERNELVET_DECLARE

template <class T>
__host__ __device__ T abs(const complex<T>&);
template <class T>
__host__ __device__ complex<T> polar(const T&, const T&);
template <class A, class B>
__host__ __device__ A pow(const A&, const B&);

}  // namespace thrust
