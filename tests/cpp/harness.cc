#include "harness.h"

#include <cstdio>
#include <cstring>
#include <vector>

namespace ropewalk::testing {
namespace {

struct Test {
  const char* name;
  void (*body)();
};

// Not a std::exception, so that the code under test cannot catch it.
struct Failure {
  std::string message;
};

std::vector<Test>& Tests() {
  static std::vector<Test> tests;
  return tests;
}

bool Passes(const Test& test) {
  try {
    test.body();
    std::printf("ok      %s\n", test.name);
    return true;
  } catch (const Failure& failure) {
    std::printf("FAILED  %s\n  %s\n", test.name, failure.message.c_str());
  } catch (const std::exception& error) {
    std::printf("FAILED  %s\n  threw: %s\n", test.name, error.what());
  }
  return false;
}

}  // namespace

bool AddTest(const char* name, void (*body)()) {
  Tests().push_back({name, body});
  return true;
}

void Fail(const char* file, int line, const std::string& message) {
  throw Failure{Join(file, ":", line, ": ", message)};
}

}  // namespace ropewalk::testing

int main(int argc, char** argv) {
  int run = 0;
  int failed = 0;
  for (const auto& test : ropewalk::testing::Tests()) {
    if (argc > 1 && !std::strstr(test.name, argv[1])) continue;
    ++run;
    failed += !ropewalk::testing::Passes(test);
    std::fflush(stdout);
  }
  std::printf("%d run, %d failed\n", run, failed);
  return run == 0 || failed > 0;
}
