#include <tvm/ffi/c_api.h>

#include <cstdio>

int main() {
  constexpr char kName[] = "ropewalk.paged_attention";
  const TVMFFIByteArray name{kName, sizeof(kName) - 1};
  TVMFFIObjectHandle function = nullptr;
  if (TVMFFIFunctionGetGlobal(&name, &function) != 0 || !function) return 1;
  std::printf("found %s\n", kName);
}
