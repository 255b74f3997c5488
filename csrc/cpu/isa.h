// Picks a build of the microkernels at run time.
#pragma once

#include <string>
#include <vector>

#include "cpu/norm_kernels.h"

namespace fastdw::cpu {

// The builds that this processor can run, fastest first.
std::vector<std::string> instruction_sets();

// Throws std::invalid_argument unless `instruction_sets` lists the name.
const Kernels& kernels_for(const std::string& name);

const NormKernels& norm_kernels_beside(const Kernels& kernels);

}  // namespace fastdw::cpu
