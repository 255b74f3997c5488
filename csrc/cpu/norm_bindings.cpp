// The CPU BatchNorm's part of fastdw._C. Tensors arrive as addresses, with zero for an absent one.
#include <pybind11/pybind11.h>

#include "cpu/branches.h"
#include "cpu/norm.h"

namespace fastdw {
namespace {

namespace py = pybind11;

// A call's arguments, which convert to whatever pointer is asked for.
template <std::size_t kCount>
class Addresses {
 public:
  explicit Addresses(const py::args& arguments) {
    if (arguments.size() != kCount) throw py::type_error("a wrong number of addresses");
    for (std::size_t i = 0; i < kCount; ++i) values_[i].value = arguments[i].cast<std::uintptr_t>();
  }

  struct Address {
    std::uintptr_t value;

    template <class T>
    operator T*() const {
      return reinterpret_cast<T*>(value);
    }
  };

  Address operator[](std::size_t i) const { return values_[i]; }

  cpu::NormTensors norm(std::size_t i) const {
    return {values_[i], values_[i + 1], values_[i + 2], values_[i + 3], values_[i + 4]};
  }

 private:
  Address values_[kCount];
};

}  // namespace

void bind_cpu_norm(py::module_& module) {
  using cpu::Branches, cpu::Norm, cpu::Statistics;
  py::class_<Statistics>(module, "CpuStatistics")
      .def(py::init([](const std::string& instruction_set, int dtype, Index channels, Index count,
                       double momentum, double eps) {
        return Statistics(instruction_set, Dtype(dtype), channels, count, momentum, eps);
      }))
      .def("fold", [](const Statistics& self, int given, int wanted, const py::args& arguments) {
        const Addresses<8> a(arguments);
        const py::gil_scoped_release release;
        self.fold(a[0], a[1], Dtype(given), {a[4], a[5], a[2], a[3], nullptr}, a[6], a[7],
                  Dtype(wanted));
      });
  py::class_<Norm>(module, "CpuNorm")
      .def(py::init(
          [](const Statistics& statistics, int dtype, Index plane, bool training, int activation) {
            return Norm(statistics, Dtype(dtype), plane, training, cpu::Activation(activation));
          }))
      .def("forward",
           [](const Norm& self, Index parts, const py::args& arguments) {
             const Addresses<10> a(arguments);
             const py::gil_scoped_release release;
             self.forward(a[0], a[1], a.norm(2), a[7], parts, a[8], a[9]);
           })
      .def("backward", [](const Norm& self, const py::args& arguments) {
        const Addresses<10> a(arguments);
        const py::gil_scoped_release release;
        self.backward(a[0], a[1], a[2], a[3], a[4], a[5], a[6], a[7], a[8], a[9]);
      });
  py::class_<Branches>(module, "CpuBranches")
      .def(py::init<const Statistics&, const Geometry&>())
      .def("forward",
           [](const Branches& self, const py::args& arguments) {
             const Addresses<22> a(arguments);
             const py::gil_scoped_release release;
             self.forward(a[0], {a[1], a[2], a[3]}, {a.norm(4), a.norm(9), a.norm(14)}, a[19],
                          a[20], a[21]);
           })
      .def("backward", [](const Branches& self, const py::args& arguments) {
        const Addresses<7> a(arguments);
        const py::gil_scoped_release release;
        self.backward(a[0], a[1], a[2], a[3], a[4], a[5], a[6]);
      });
}

}  // namespace fastdw
