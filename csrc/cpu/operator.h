// A convolution as Python calls it: on a list of addresses, and with any DO-Conv filters composed
// into workspace on the way in and their gradient taken apart on the way out.
#pragma once

#include <optional>

#include "cpu/compose.h"
#include "cpu/fusion.h"

namespace fastdw::cpu {

template <class Convolution>
class Operator {
 public:
  Operator(const Kernels& kernels, const Geometry& geometry, const Fusion& fusion,
           const Composer* composer)
      : separable_(geometry.pointwise), fusion_(fusion), convolution_(kernels, geometry, fusion) {
    if (composer) composer_.emplace(*composer);
  }

  // Each call of next() gives an address, in the order of the fields of `ForwardTensors`.
  template <class Next>
  ForwardTensors forward_tensors(Next next) const {
    return {next(),
            parameters(next),
            fusion_.residual ? next() : nullptr,
            next(),
            next(),
            next(),
            next(),
            next()};
  }

  template <class Next>
  BackwardTensors backward_tensors(Next next) const {
    return {next(), next(), parameters(next), next(), parameters(next), next(), next(),
            next(), next(), next(),           next()};
  }

  bool measures() const { return convolution_.measures(); }

  void forward(ForwardTensors t) const {
    Buffer filters;
    if (composer_) t.weights.filters = compose(t.weights, filters);
    convolution_.forward(t);
  }

  void backward(const BackwardTensors& given) const {
    if (!composer_) return convolution_.backward(given);
    BackwardTensors t = given;
    Buffer filters, grad_filters;
    t.weights.filters = compose(given.weights, filters);
    const bool wanted = given.grads.filters || given.grads.D;
    t.grads.filters = wanted ? room(grad_filters) : nullptr;
    convolution_.backward(t);
    if (!wanted) return;
    composer_->backward(t.grads.filters, given.weights.filters, given.weights.D,
                        given.grads.filters, given.grads.D);
  }

 private:
  template <class Next>
  Parameters parameters(Next& next) const {
    return {fusion_.bare ? nullptr : next(), separable_ ? next() : nullptr,
            fusion_.middle_bias ? next() : nullptr, composer_ ? next() : nullptr};
  }

  float* room(Buffer& buffer) const { return buffer.reserve(composer_->weights()); }

  float* compose(const Parameters& weights, Buffer& buffer) const {
    float* const filters = room(buffer);
    composer_->forward(weights.filters, weights.D, filters);
    return filters;
  }

  const bool separable_;
  const Fusion fusion_;
  const Convolution convolution_;
  std::optional<Composer> composer_;
};

}  // namespace fastdw::cpu
