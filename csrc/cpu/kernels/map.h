// Activations and their gradients over a grid of vectors, which is meant to be in cache.
#pragma once

#include "cpu/kernels/activation.h"

namespace fastdw::cpu::FASTDW_ISA {

template <class Function>
FASTDW_INLINE void for_vectors(const Map m, Function function) {
  for (Index row = 0; row < m.rows; ++row) {
    float* target = m.target.data + row * m.target.row;
    const float* source = m.source.data + row * m.source.row;
    const float* other = m.other.data + row * m.other.row;
    _Pragma("GCC unroll 2") for (Index i = 0; i < m.count; ++i) {
      store(target + i * m.target.step,
            function(load(source + i * m.source.step), other + i * m.other.step));
    }
  }
}

template <Activation kActivation>
void map_activation(const Map& m) {
  if (m.other.data) {
    for_vectors(m,
                [](Vector z, const float* more) { return activate<kActivation>(z + load(more)); });
  } else {
    for_vectors(m, [](Vector z, const float*) { return activate<kActivation>(z); });
  }
}

template <Activation kActivation>
void map_gradient(const Map& m) {
  for_vectors(m, [](Vector z, const float* grad) {
    return activation_gradient<kActivation>(z, load(grad));
  });
}

}  // namespace fastdw::cpu::FASTDW_ISA
