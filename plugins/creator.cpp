#include "creator.h"

#include "errors.h"
#include "plugin.h"

namespace unpool::trt {

using namespace nvinfer1;

namespace {

class Creator final : public IPluginCreatorV3One {
 public:
  Creator(const unpool_op_info& op, const char* name_space) : op_(op), namespace_(name_space) {
    for (int i = 0; i < op.attribute_count; ++i)
      fields_.emplace_back(op.attributes[i].name, nullptr, field_type(op.attributes[i]));
    names_ = {op.attribute_count, fields_.data()};
  }

  IPluginV3* createPlugin(const char*, const PluginFieldCollection* fields,
                          TensorRTPhase phase) noexcept override {
    IPluginV3* plugin = nullptr;
    guarded([&] { plugin = create_plugin(op_, fields, phase); });
    return plugin;
  }

  const PluginFieldCollection* getFieldNames() noexcept override { return &names_; }
  const char* getPluginName() const noexcept override { return op_.name; }
  const char* getPluginVersion() const noexcept override { return plugin_version(); }
  const char* getPluginNamespace() const noexcept override { return namespace_; }

 private:
  const unpool_op_info& op_;
  const char* namespace_;
  std::vector<PluginField> fields_;
  PluginFieldCollection names_;
};

}  // namespace

const std::vector<IPluginCreatorInterface*>& creators() {
  static const auto* all = [] {
    auto* list = new std::vector<IPluginCreatorInterface*>;
    for (int i = 0; const unpool_op_info* op = unpool_op(i); ++i)

      if (op->kind == UNPOOL_PLAIN || op->kind == UNPOOL_RETIRED)
        list->push_back(new Creator(*op, UNPOOL_DOMAIN));
    return list;
  }();
  return *all;
}

IPluginCreatorInterface* const* placeholder_creator() {
  static IPluginCreatorInterface* const creator =
      new Creator(*unpool_op(0), UNPOOL_DOMAIN ".placeholder");
  return &creator;
}

}  // namespace unpool::trt
