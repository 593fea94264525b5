#include "cudnn/saved_choices.h"

#include <unistd.h>

#include <filesystem>
#include <fstream>
#include <sstream>

#include "cuda/runtime.h"

namespace unpool::cudnn {
namespace {

namespace fs = std::filesystem;

// Empty if nothing is to be saved.
fs::path cache_folder() {
  if (const char* chosen = getenv("UNPOOL_CACHE_DIR")) return chosen;
  if (const char* all = getenv("XDG_CACHE_HOME"); all && *all) return fs::path(all) / "unpool";
  const char* home = getenv("HOME");
  return home && *home ? fs::path(home) / ".cache" / "unpool" : fs::path();
}

std::string hash_of(const std::string& text) {
  return std::to_string(std::hash<std::string>()(text));
}

// All that a choice depends on. A compiled kernel suits only the code that described its layer.
std::string key_of(const Layer& layer) {
  thread_local int known_device = -1;
  thread_local std::string device_name;
  if (const int device = cuda::current_device(); device != known_device) {
    const char* name = cuda::device_name();
    device_name = name ? name : "", known_device = device;
  }
  return UNPOOL_CUDNN_SOURCES_HASH + device_name + std::to_string(version()) +
         std::string(reinterpret_cast<const char*>(&layer), sizeof layer);
}

fs::path file_for(const std::string& key) {
  const fs::path folder = cache_folder();
  return folder.empty() ? folder : folder / "engines" / hash_of(key);
}

// A file has two lines, and then any compiled kernel. The first is a hash of the key and the rest.
// The second has the engine's form, index and use of tensor cores, then each knob and its value.
std::string contents_for(const std::string& key, const Plan& plan) {
  const Engine& engine = plan.engine();
  std::ostringstream text;
  text.imbue(std::locale::classic());
  text << int(engine.form) << ' ' << engine.index << ' ' << engine.has_tensor_cores;
  for (auto [name, value] : engine.knobs) text << ' ' << name << ' ' << value;
  text << '\n';
  try {
    const std::vector<char> compiled =
        engine.form == Form::kCompiled ? plan.text() : std::vector<char>();
    text.write(compiled.data(), compiled.size());
  } catch (const Refusal&) {  // Its kernel must then be compiled again.
  }
  return hash_of(key + text.str()) + '\n' + text.str();
}

}  // namespace

std::optional<SavedChoice> load_choice(const Layer& layer) {
  const std::string key = key_of(layer);
  std::ifstream file(file_for(key), std::ios::binary);
  if (!file) return {};
  std::string hash;
  std::ostringstream rest;
  std::getline(file, hash);
  rest << file.rdbuf();
  const std::string text = rest.str();
  if (hash != hash_of(key + text)) {
    forget_choice(layer);
    return {};
  }

  const size_t line_end = text.find('\n');
  std::istringstream numbers(text.substr(0, line_end));
  numbers.imbue(std::locale::classic());
  SavedChoice choice;
  choice.compiled.assign(text.begin() + line_end + 1, text.end());
  int form;
  numbers >> form >> choice.engine.index >> choice.engine.has_tensor_cores;
  choice.engine.form = Form(form);
  for (Knobs::value_type knob; numbers >> knob.first >> knob.second;)
    choice.engine.knobs.push_back(knob);
  return choice;
}

bool save_choice(const Layer& layer, const Plan& plan) {
  const std::string key = key_of(layer);
  const fs::path path = file_for(key);
  if (path.empty()) return false;
  const std::string contents = contents_for(key, plan);
  std::error_code ignored;
  fs::create_directories(path.parent_path(), ignored);
  std::string temporary = path.string() + ".XXXXXX";
  const int file = mkstemp(temporary.data());
  if (file < 0) return false;
  const bool is_whole = write(file, contents.data(), contents.size()) == ssize_t(contents.size());
  const bool is_closed = close(file) == 0;
  // Unlike a rename, a link does not replace a file that is there.
  const bool is_saved = is_whole && is_closed && link(temporary.c_str(), path.c_str()) == 0;
  unlink(temporary.c_str());
  return is_saved;
}

void forget_choice(const Layer& layer) { unlink(file_for(key_of(layer)).c_str()); }

}  // namespace unpool::cudnn
