// The CPU backend's part of fastdw._C.
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <array>
#include <tuple>

#include "addresses.h"
#include "cpu/dense_gradient.h"
#include "cpu/isa.h"
#include "cpu/operator.h"
#include "cpu/planar.h"
#include "cpu/separable.h"
#include "cpu/threads.h"
#include "cpu/winograd.h"

namespace fastdw {
namespace {

namespace py = pybind11;

// A single column is the same memory as a single row, and rows are what the kernels run along.
Geometry with_long_rows(Geometry g) {
  if (g.width.size == 1 && g.width.out == 1 && g.width.taps == 1) std::swap(g.height, g.width);
  return g;
}

// Gives the tensors' addresses in turn, and then nulls.
auto in_turn(const py::args& tensors) {
  return [found = addresses<17>(tensors), index = 0]() mutable { return found[index++].value; };
}

template <class Convolution>
void bind_operator(py::module_& module, const char* name) {
  using Operator = cpu::Operator<Convolution>;
  py::class_<Operator>(module, name)
      .def(py::init([](const std::string& instruction_set, const Geometry& geometry,
                       cpu::Fusion fusion, const cpu::Composer* composer) {
        fusion.composed = composer;
        return new Operator(cpu::kernels_for(instruction_set), with_long_rows(geometry), fusion,
                            composer);
      }))
      .def("measures", &Operator::measures)
      .def("forward",
           [](const Operator& self, const py::args& given) {
             const auto tensors = self.forward_tensors(in_turn(given));
             py::gil_scoped_release release;
             self.forward(tensors);
           })
      .def("backward", [](const Operator& self, const py::args& given) {
        const auto tensors = self.backward_tensors(in_turn(given));
        py::gil_scoped_release release;
        self.backward(tensors);
      });
}

void bind_options(py::module_& module) {
  using cpu::Activation;
  py::class_<cpu::Fusion>(module, "CpuFusion")
      .def(py::init(
          [](int input, int middle, int output, bool middle_bias, bool residual, bool bare) {
            return cpu::Fusion{Activation{input}, Activation{middle}, Activation{output},
                               middle_bias,       residual,           bare};
          }))
      .def("in_series", [](cpu::Fusion fusion, bool normalises, int pulled) {
        fusion.normalises = normalises;
        fusion.pulled = Activation{pulled};
        return fusion;
      });
  py::class_<cpu::Composer>(module, "CpuComposer")
      .def(py::init([](const std::string& instruction_set, int dtype, int parameter_dtype,
                       bool channels_last, Index groups, Index copies, Index channels, Index taps,
                       Index depth) {
        return new cpu::Composer(cpu::kernels_for(instruction_set),
                                 {Dtype{dtype}, Dtype{parameter_dtype}, channels_last, groups,
                                  copies, channels, taps, depth});
      }))
      .def("forward",
           [](const cpu::Composer& self, const py::args& tensors) {
             const auto a = addresses<3>(tensors);
             py::gil_scoped_release release;
             self.forward(a[0], a[1], a[2]);
           })
      .def("backward", [](const cpu::Composer& self, const py::args& tensors) {
        const auto a = addresses<5>(tensors);
        py::gil_scoped_release release;
        self.backward(a[0], a[1], a[2], a[3], a[4]);
      });
}

// A pass of a dense convolution, on this many tensors.
template <int kCount, class Dense, class Pass>
void bind_pass(py::module_& module, const char* name, Pass pass) {
  module.def(name, [pass](const std::string& instruction_set, const Geometry& geometry,
                          bool weight_channels_last, const py::args& tensors) {
    const auto found = addresses<kCount>(tensors);
    py::gil_scoped_release release;
    const Dense dense(cpu::kernels_for(instruction_set), geometry, weight_channels_last);
    std::apply([&](auto... each) { (dense.*pass)(each...); }, found);
  });
}

void bind_dense(py::module_& module) {
  using cpu::DenseGradient, cpu::Winograd;
  bind_pass<3, DenseGradient>(module, "cpu_dense_gradient", &DenseGradient::run);
  bind_pass<4, Winograd>(module, "cpu_winograd_forward", &Winograd::forward);
  bind_pass<3, Winograd>(module, "cpu_winograd_input_gradient", &Winograd::input_gradient);
  bind_pass<3, Winograd>(module, "cpu_winograd_weight_gradient", &Winograd::weight_gradient);
}

Axis axis(const std::array<Index, 6>& a) { return {a[0], a[1], a[2], a[3], a[4], a[5]}; }

}  // namespace

void bind_cpu(py::module_& module) {
  py::class_<Geometry>(module, "Geometry")
      .def(py::init([](int dtype, bool channels_last, Index batch, Index channels, Index multiplier,
                       Index pointwise, std::array<Index, 6> height, std::array<Index, 6> width) {
        return Geometry{static_cast<Dtype>(dtype),
                        channels_last,
                        batch,
                        channels,
                        multiplier,
                        pointwise,
                        axis(height),
                        axis(width)};
      }));
  bind_options(module);
  bind_operator<cpu::Depthwise>(module, "CpuDepthwise");
  bind_operator<cpu::Planar>(module, "CpuPlanar");
  module.def("cpu_planar_suits", [](const std::string& instruction_set, const Geometry& geometry) {
    return cpu::Planar::suits(cpu::kernels_for(instruction_set), with_long_rows(geometry));
  });
  bind_operator<cpu::Separable>(module, "CpuSeparable");
  module.def("cpu_separable_pairs",
             [](const std::string& instruction_set, const Geometry& geometry) {
               return cpu::Separable::pairs(cpu::kernels_for(instruction_set), geometry);
             });
  bind_dense(module);
  module.def("cpu_instruction_sets", cpu::instruction_sets);
  module.def("cpu_use_thread_pool", cpu::use_thread_pool);
  module.def(
      "cpu_multiply_add_peak",
      [](const std::string& name, bool bf16) {
        return cpu::multiply_add_peak(cpu::kernels_for(name), bf16);
      },
      py::call_guard<py::gil_scoped_release>());
}

}  // namespace fastdw
