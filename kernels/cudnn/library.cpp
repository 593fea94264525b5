#include "cudnn/library.h"

#include <dlfcn.h>

#include <algorithm>
#include <string>

#include "core/error.h"

namespace unpool::cudnn {
namespace {

void* find(const char* name) {
  // A runtime that has loaded cuDNN already is given the same copy.
  static void* const library = dlopen("libcudnn.so.9", RTLD_NOW | RTLD_NODELETE);
  void* function = library ? dlsym(library, name) : nullptr;
  require(function, "cuDNN 9 cannot be loaded; libcudnn.so.9 must be on the library path");
  return function;
}

template <class Signature>
Signature* function(const char* name) {
  return reinterpret_cast<Signature*>(find(name));
}

struct Library {
  int (*create)(void**) = function<int(void**)>("cudnnCreate");
  int (*destroy)(void*) = function<int(void*)>("cudnnDestroy");
  int (*set_stream)(void*, void*) = function<int(void*, void*)>("cudnnSetStream");
  const char* (*status_name)(int) = function<const char*(int)>("cudnnGetErrorString");
  int (*create_descriptor)(int,
                           void**) = function<int(int, void**)>("cudnnBackendCreateDescriptor");
  int (*destroy_descriptor)(void*) = function<int(void*)>("cudnnBackendDestroyDescriptor");
  int (*finish)(void*) = function<int(void*)>("cudnnBackendFinalize");
  int (*write)(void*, int, int, int64_t, const void*) =
      function<int(void*, int, int, int64_t, const void*)>("cudnnBackendSetAttribute");
  int (*read)(void*, int, int, int64_t, int64_t*, void*) =
      function<int(void*, int, int, int64_t, int64_t*, void*)>("cudnnBackendGetAttribute");
  int (*execute)(void*, void*, void*) = function<int(void*, void*, void*)>("cudnnBackendExecute");
};

const Library& library() {
  static const Library loaded;
  return loaded;
}

void check(int status) {
  if (status) throw Refusal(std::string("cuDNN reports ") + library().status_name(status));
}

}  // namespace

size_t version() { return function<size_t()>("cudnnGetVersion")(); }

Handle make_handle(void* stream) {
  void* raw;
  check(library().create(&raw));
  Handle handle(raw, library().destroy);
  check(library().set_stream(raw, stream));
  return handle;
}

struct Descriptor::Owned {
  void* raw = nullptr;
  std::vector<Descriptor> needed;
  ~Owned() {
    if (raw) library().destroy_descriptor(raw);
  }
};

Descriptor::Descriptor(Kind kind) : owned_(std::make_shared<Owned>()) {
  check(library().create_descriptor(kind, &owned_->raw));
}

Descriptor& Descriptor::set(Descriptors field, const std::vector<Descriptor>& values) {
  std::vector<void*> raw;
  for (const Descriptor& value : values) raw.push_back(value.owned_->raw);
  owned_->needed.insert(owned_->needed.end(), values.begin(), values.end());
  return set(Pointers{field.name, field.type}, raw);
}

Descriptor& Descriptor::finish() {
  check(library().finish(owned_->raw));
  return *this;
}

std::vector<Descriptor> Descriptor::get(Descriptors field, Kind kind, int most) const {
  std::vector<Descriptor> values;
  std::vector<void*> raw;
  for (int i = 0; i < most; ++i) {
    Owned& value = *values.emplace_back(kind).owned_;
    value.needed.push_back(*this);
    raw.push_back(value.raw);
  }
  values.erase(values.begin() + read(field.name, field.type, most, raw.data()), values.end());
  return values;
}

std::vector<char> Descriptor::get_text(Field<char> field) const {
  int64_t length = 0;
  check(library().read(owned_->raw, field.name, field.type, 0, &length, nullptr));
  return get(field, int(length));
}

void Descriptor::execute(const Handle& handle, const Descriptor& pointers) const {
  check(library().execute(handle.get(), owned_->raw, pointers.owned_->raw));
}

void Descriptor::write(int name, Type type, int64_t count, const void* values) {
  check(library().write(owned_->raw, name, type, count, values));
}

int64_t Descriptor::read(int name, Type type, int64_t most, void* values) const {
  int64_t count = 0;
  check(library().read(owned_->raw, name, type, most, &count, values));
  return std::min(count, most);
}

}  // namespace unpool::cudnn
