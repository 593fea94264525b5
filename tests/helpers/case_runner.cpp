// Runs operators on the CPU for test_aarch64.py, which has no Python for that processor.
//
// A request on standard input holds the operator's name, its attributes, the descriptions of all
// tensors, the inputs' bytes and the outputs' sizes. A list is an int32 count and then its items.
// The answer is the outputs' bytes.
#include <cstdio>
#include <cstdlib>
#include <deque>
#include <vector>

#include "unpool.h"

namespace {

template <class T>
std::vector<T> read_items(size_t count) {
  std::vector<T> items(count);
  if (std::fread(items.data(), sizeof(T), count, stdin) != count) std::exit(0);
  return items;
}

int32_t read_count() { return read_items<int32_t>(1)[0]; }

template <class T>
std::vector<T> read_list() {
  return read_items<T>(read_count());
}

void check(const char* error) {
  if (!error) return;
  std::fprintf(stderr, "%s\n", error);
  std::exit(1);
}

void serve_request() {
  std::deque<std::vector<char>> memory;
  std::deque<std::vector<double>> numbers;
  const char* op = memory.emplace_back(read_list<char>()).data();
  std::vector<unpool_attribute> attributes(read_count());
  for (auto& attribute : attributes) {
    attribute.name = memory.emplace_back(read_list<char>()).data();
    attribute.values = numbers.emplace_back(read_list<double>()).data();
    attribute.count = int32_t(numbers.back().size());
  }
  auto inputs = read_list<unpool_tensor>(), outputs = read_list<unpool_tensor>();
  for (auto& input : inputs) input.data = memory.emplace_back(read_list<char>()).data();
  for (auto& output : outputs) output.data = memory.emplace_back(read_count(), 0x5a).data();

  unpool_node* node;
  const unpool_context context{};
  check(unpool_create(op, attributes.data(), int32_t(attributes.size()), &node));
  check(unpool_run(node, inputs.data(), int32_t(inputs.size()), outputs.data(), &context));
  unpool_destroy(node);
  for (auto output = memory.end() - outputs.size(); output != memory.end(); ++output)
    std::fwrite(output->data(), 1, output->size(), stdout);
  std::fflush(stdout);
}

}  // namespace

int main() {
  while (true) serve_request();
}
