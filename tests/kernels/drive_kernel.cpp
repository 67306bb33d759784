// Steps raw runs with a kernel's file and nothing else, so that it can run under an emulator of another CPU.
// Usage: drive_kernel KERNEL STEP OPTION=VALUE... FORMAT:FILE..., with a file for each stream, or "0:".
// The files are rewritten. It prints the gradient's sum of squares.
#include <dlfcn.h>

#include <cstdio>
#include <fstream>
#include <iterator>
#include <map>
#include <string>
#include <vector>

#include "native/abi.h"

using namespace scriptoptim::native;

int main(int count, char** arguments) {
  void* library = dlopen(arguments[1], RTLD_NOW);
  if (!library) return std::puts(dlerror()), 1;
  const Kernel& kernel = *reinterpret_cast<const Kernel* (*)()>(dlsym(library, "scriptoptim_kernel"))();
  std::map<std::string, double> given;
  std::vector<std::string> paths, contents;
  Streams streams{};
  for (const std::string& word : std::vector<std::string>(arguments + 3, arguments + count)) {
    if (word[1] != ':') {
      given[word.substr(0, word.find('='))] = std::stod(word.substr(word.find('=') + 1));
      continue;
    }
    streams.format[paths.size()] = Format(word[0] - '0');
    std::ifstream file(paths.emplace_back(word.substr(2)), std::ios::binary);
    contents.emplace_back(std::istreambuf_iterator<char>(file), std::istreambuf_iterator<char>());
  }
  for (std::size_t s = 0; s < paths.size(); ++s)
    streams.data[s] = paths[s].empty() ? nullptr : contents[s].data();

  std::vector<double> options, scalars;
  for (auto name = kernel.options; *name; ++name) options.push_back(given.at(*name));
  for (auto name = kernel.scalars; *name; ++name) scalars.push_back(given.at(*name));
  Coefficients coefficients{};
  double facts[kMaxFacts]{};
  kernel.ranks[0].form->prepare(options.data(), std::stod(arguments[2]), scalars.data(), facts, coefficients);
  coefficients.grad_factor = given["maximize"] ? -1 : 1;
  const Index length = contents[kParam].size() / size_of(streams.format[kParam]);
  kernel.update(coefficients, streams, 0, length);
  std::printf("%.17g\n", kernel.sum_of_squares(streams.data[kGrad], streams.format[kGrad], 0, length));
  for (std::size_t s = 0; s < paths.size(); ++s) std::ofstream(paths[s], std::ios::binary) << contents[s];
}
