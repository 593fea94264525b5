// The engines that timing has chosen, kept on disk.
//
// Engines round differently, and timing need not choose the same one twice. With the choice saved,
// every process on the machine gives the same bits, and none but the first has to time or compile.
//
// Each layer has a file in the cache folder (see docs/onnxruntime.md). A folder that cannot be
// written saves nothing, and a damaged file is removed.
#pragma once

#include <optional>

#include "cudnn/plan.h"

namespace unpool::cudnn {

struct SavedChoice {
  Engine engine;
  std::vector<char> compiled;  // `Plan::text`, if the engine compiles a kernel
};

// All three are for the current device.
std::optional<SavedChoice> load_choice(const Layer& layer);
// Returns false if nothing was saved, as when another process has saved its choice first.
bool save_choice(const Layer& layer, const Plan& plan);
void forget_choice(const Layer& layer);

}  // namespace unpool::cudnn
