// A test program is a list of TEST blocks. An argument runs only the tests whose names contain it.
// This stands in for a framework so that ctest needs neither root nor a download.
#pragma once

#include <cmath>
#include <exception>
#include <sstream>
#include <string>

namespace ropewalk::testing {

bool AddTest(const char* name, void (*body)());
// Ends the current test.
[[noreturn]] void Fail(const char* file, int line, const std::string& message);

template <class... Parts>
std::string Join(const Parts&... parts) {
  std::ostringstream text;
  text.precision(10);
  (text << ... << parts);
  return text.str();
}

// The message of the exception that `body` throws.
template <class Body>
std::string ErrorOf(Body body) {
  try {
    body();
  } catch (const std::exception& error) {
    return error.what();
  }
  return "(nothing was thrown)";
}

}  // namespace ropewalk::testing

#define TEST(name)                                                                  \
  static void Test##name();                                                         \
  static const bool kAdded##name = ::ropewalk::testing::AddTest(#name, Test##name); \
  static void Test##name()

// Further arguments are printed on failure.
#define CHECK(condition, ...)                                                      \
  do {                                                                             \
    if (!(condition)) {                                                            \
      ::ropewalk::testing::Fail(                                                   \
          __FILE__, __LINE__,                                                      \
          ::ropewalk::testing::Join(#condition __VA_OPT__(, ": ", ) __VA_ARGS__)); \
    }                                                                              \
  } while (false)

#define CHECK_EQ(a, b) CHECK((a) == (b), (a), " against ", (b))
#define CHECK_NEAR(a, b, tolerance) CHECK(std::abs((a) - (b)) <= (tolerance), (a), " against ", (b))

#define CHECK_THROWS(statement, part_of_message)                                 \
  do {                                                                           \
    const std::string thrown = ::ropewalk::testing::ErrorOf([&] { statement; }); \
    CHECK(thrown.find(part_of_message) != std::string::npos, thrown);            \
  } while (false)
