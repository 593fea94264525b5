// Runs a model that has ai.unpool nodes in ONNX Runtime, without Python.
//
//   c++ -std=c++17 run_model.cpp -I HEADERS -L LIBRARIES -lonnxruntime -o run_model
//   ./run_model "$(unpool path onnxruntime)" model.onnx
//
// The model has one float32 input of a static shape, which gets 0, 1, 2, ... It prints the first
// output.
#include <onnxruntime_cxx_api.h>

#include <iostream>
#include <numeric>

int main(int argc, char** argv) try {
  if (argc != 3) {
    std::cerr << "usage: run_model libunpool_ort.so MODEL\n";
    return 2;
  }
  Ort::Env environment;
  Ort::SessionOptions options;
  options.RegisterCustomOpsLibrary(argv[1]);
  Ort::Session session(environment, argv[2], options);

  Ort::AllocatorWithDefaultOptions allocator;
  auto shape = session.GetInputTypeInfo(0).GetTensorTypeAndShapeInfo().GetShape();
  auto x = Ort::Value::CreateTensor<float>(allocator, shape.data(), shape.size());
  float* values = x.GetTensorMutableData<float>();
  std::iota(values, values + x.GetTensorTypeAndShapeInfo().GetElementCount(), 0.0f);

  auto input = session.GetInputNameAllocated(0, allocator);
  auto output = session.GetOutputNameAllocated(0, allocator);
  const char *input_name = input.get(), *output_name = output.get();
  auto results = session.Run({}, &input_name, &x, 1, &output_name, 1);
  for (size_t i = 0; i < results[0].GetTensorTypeAndShapeInfo().GetElementCount(); ++i)
    std::cout << results[0].GetTensorData<float>()[i] << '\n';
} catch (const Ort::Exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
