// The native module, fastdw._C. It neither includes nor links torch: tensors arrive as addresses.
#include <pybind11/pybind11.h>

namespace fastdw {
void bind_cpu(pybind11::module_& module);
void bind_cpu_norm(pybind11::module_& module);
void bind_launcher(pybind11::module_& module);
}  // namespace fastdw

PYBIND11_MODULE(_C, module) {
  fastdw::bind_cpu(module);
  fastdw::bind_cpu_norm(module);
  fastdw::bind_launcher(module);
}
