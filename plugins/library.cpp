// The two ways into TensorRT's registry: the exports that loadLibrary calls, and self-registration
// for hosts that only dlopen the library (Polygraphy, trtexec --staticPlugins, Triton).
#include <dlfcn.h>
#include <execinfo.h>

#include <algorithm>
#include <cstring>
#include <filesystem>

#include "creator.h"
#include "errors.h"

namespace unpool::trt {

using namespace nvinfer1;

namespace {

const std::string kRtx = "libtensorrt_rtx.so.1";

// IPluginRegistry's vtable changed in TensorRT 11, so only runtimes that share our headers' layout
// are asked. TensorRT-RTX takes plugins from 1.7 on, with the layout of 11.
const std::vector<std::string> kMatchingRuntimes =
#if NV_TENSORRT_MAJOR == 10
    {"libnvinfer.so.10", "libnvinfer_lean.so.10"};
#elif NV_TENSORRT_MAJOR <= 11
    {"libnvinfer.so.11", "libnvinfer_lean.so.11", kRtx};
#else
    {};
#endif

template <class Result>
Result call(void* runtime, const char* name) {
  auto* function = reinterpret_cast<Result (*)()>(dlsym(runtime, name));
  return function ? function() : Result{};
}

// Gives the runtimes that are loaded. If there are none it loads them, as linking to them would.
std::vector<void*> open_runtimes() {
  std::vector<void*> runtimes;
  for (int mode : {RTLD_NOLOAD, 0}) {
    for (const std::string& name : kMatchingRuntimes)
      if (void* runtime = dlopen(name.c_str(), RTLD_LAZY | mode))
        if (name != kRtx || call<int32_t>(runtime, "getInferLibMinorVersion") >= 7)
          runtimes.push_back(runtime);
    if (!runtimes.empty()) break;
  }
  return runtimes;
}

// Whether this call comes from inside that runtime, as it does under loadLibrary.
bool is_called_by(void* runtime) {
  Dl_info library, caller;
  if (!dladdr(dlsym(runtime, "getPluginRegistry"), &library)) return false;
  void* frames[32];
  return std::any_of(frames, frames + backtrace(frames, std::size(frames)), [&](void* frame) {
    return dladdr(frame, &caller) && caller.dli_fbase == library.dli_fbase;
  });
}

// Without the alias, TensorRT-RTX's parser aborts on a plugin node. See CMakeLists.txt.
void load_rtx_alias() {
  Dl_info self;
  if (dlopen(kRtx.c_str(), RTLD_LAZY | RTLD_NOLOAD) && dladdr(&kRtx, &self)) {
    std::filesystem::path library = self.dli_fname;
    dlopen(library.replace_filename("libunpool_rtx_alias.so").c_str(), RTLD_LAZY);
  }
}

// Whether another copy of this library, or the Python plugin, came first.
bool has_our_creators(const IPluginRegistry& registry) {
  int32_t count = 0;
  IPluginCreatorInterface* const* all = registry.getAllCreators(&count);
  return std::any_of(all, all + count, [](IPluginCreatorInterface* creator) {
    if (std::strcmp(creator->getInterfaceInfo().kind, creators()[0]->getInterfaceInfo().kind))
      return false;
    const char* space = static_cast<IPluginCreatorV3One*>(creator)->getPluginNamespace();
    return space && !std::strcmp(space, UNPOOL_DOMAIN);
  });
}

// Gives the runtimes whose global registries now hold the creators. Under loadLibrary there are
// none, because TensorRT goes on to put the creators in the registry that its caller chose.
std::vector<void*> register_self() {
  std::vector<void*> joined;
  guarded([&] {
    const std::vector<void*> runtimes = open_runtimes();
    load_rtx_alias();
    if (std::any_of(runtimes.begin(), runtimes.end(), is_called_by)) return;
    for (void* runtime : runtimes) {
      auto* registry = call<IPluginRegistry*>(runtime, "getPluginRegistry");
      if (!registry || has_our_creators(*registry)) continue;
      for (auto* creator : creators()) registry->registerCreator(*creator, UNPOOL_DOMAIN);
      joined.push_back(runtime);
    }
  });
  return joined;
}

const std::vector<void*> joined = register_self();

}  // namespace
}  // namespace unpool::trt

// loadLibrary refuses a library without this export.
UNPOOL_EXPORT void setLoggerFinder(nvinfer1::ILoggerFinder*) {}

UNPOOL_EXPORT nvinfer1::IPluginCreatorInterface* const* getCreators(int32_t& count) {
  using namespace unpool::trt;
  // After an earlier dlopen the creators are in the global registry, where every builder and
  // runtime finds them. loadLibrary fails on a creator that is registered already, and on none.
  if (std::any_of(joined.begin(), joined.end(), is_called_by)) {
    count = 1;
    return placeholder_creator();
  }
  count = int32_t(creators().size());
  return creators().data();
}
