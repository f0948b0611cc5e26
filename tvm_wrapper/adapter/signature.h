// What a function accepts, written as text and parsed by the compiler:
//
//   "q: real[T,H,D], pos: index[T], scale: float?, out: mut real[T,H,D] = q"
//
// Scalars are int, float, bool, str and any. `?` admits None. The dtypes of tensors are
//   real     float32, float16 or bfloat16; the same for every `real` of a call
//   weights  the same three; the same for every `weights` of a call
//   stored   that type, float8_e4m3fn or float8_e5m2; the same for every `stored` of a call
//   table    that type or float32
//   mask     that type, float32 or bool
//   float32
//   index    int32 or int64
// A dimension is a sum of products of numbers and names, such as `B+1` or `Hq+2*Hkv`. A name takes
// its value from the int argument of that name, or else from the first tensor that shows it. The
// entry sees a product of two names, `H*D`, as two axes. `[T,H*D]|[T,H,D]` admits either rank.
// `mut` marks what is written, and `= a|b` names the inputs that it may be identical to.
// A call may end anywhere after a `;`, and what it leaves out is None.
#pragma once

#include <cstdint>
#include <string_view>

#include "ropewalk/core/overlap.h"

namespace ropewalk::adapter {

inline constexpr int kMaxParameters = 32;
inline constexpr int kMaxNames = 32;

enum class Kind : uint8_t {
  kInt,
  kFloat,
  kBool,
  kStr,
  kAny,
  kReal,
  kWeights,
  kStored,
  kTable,
  kMask,
  kFloat32,
  kIndex
};

struct Term {
  int16_t factor = 1;
  int8_t names[2] = {-1, -1};  // -1 for none
};

struct Dimension {
  Term terms[3];
  int8_t num_terms = 0;

  constexpr bool IsName() const {
    return num_terms == 1 && terms[0].factor == 1 && terms[0].names[0] >= 0 &&
           terms[0].names[1] < 0;
  }
  constexpr uint32_t Names() const {
    uint32_t bits = 0;
    for (const Term& term : terms) {
      for (const int name : term.names) bits |= name < 0 ? 0 : 1u << name;
    }
    return bits;
  }
  constexpr bool IsTwoAxes() const {
    return num_terms == 1 && terms[0].factor == 1 && terms[0].names[1] >= 0;
  }
};

struct Shape {
  std::string_view text;
  Dimension dimensions[kMaxRank];
  int8_t rank = 0;
  uint32_t formula_names = 0;  // one bit for each name in a dimension that is more than a name
};

struct Parameter {
  std::string_view name;
  Kind kind = Kind::kInt;
  bool optional = false;
  bool written = false;
  int8_t num_shapes = 0;
  int8_t dimension_name = -1;  // for an int that shapes mention
  uint32_t may_equal = 0;      // one bit for each parameter
  Shape shapes[3];

  constexpr bool IsTensor() const { return kind >= Kind::kReal; }
};

// Not constexpr, so that reaching it stops the compiler, which then shows the reason.
void SignatureError(const char* reason);

class Signature {
 public:
  // `function` is the name without "ropewalk.".
  consteval Signature(std::string_view function, std::string_view text)
      : function(function), text(text) {
    std::string_view rest = text;
    ParseParameters(rest);
    num_required = num_parameters;
    if (Take(rest, ';')) ParseParameters(rest);
    if (!rest.empty()) SignatureError("expected a comma");
    for (int i = 0; i < num_parameters; ++i) {
      if (i >= num_required && !parameters[i].optional) SignatureError("expected ? after ;");
      if (parameters[i].kind != Kind::kInt) continue;
      parameters[i].dimension_name = static_cast<int8_t>(FindName(parameters[i].name));
    }
  }

  constexpr int FindParameter(std::string_view name) const {
    for (int i = 0; i < num_parameters; ++i) {
      if (parameters[i].name == name) return i;
    }
    return -1;
  }

  constexpr int FindName(std::string_view name) const {
    for (int i = 0; i < num_names; ++i) {
      if (names[i] == name) return i;
    }
    return -1;
  }

  constexpr bool AllowsInPlace() const {
    for (int i = 0; i < num_parameters; ++i) {
      if (parameters[i].may_equal) return true;
    }
    return false;
  }

  std::string_view function;
  std::string_view text;
  Parameter parameters[kMaxParameters];
  std::string_view names[kMaxNames];  // of dimensions
  int num_parameters = 0;
  int num_required = 0;
  int num_names = 0;

 private:
  static constexpr bool IsDigit(char c) { return c >= '0' && c <= '9'; }

  static constexpr void SkipSpace(std::string_view& rest) {
    while (!rest.empty() && (rest[0] == ' ' || rest[0] == '\n')) rest.remove_prefix(1);
  }

  static constexpr bool Take(std::string_view& rest, char c) {
    SkipSpace(rest);
    if (rest.empty() || rest[0] != c) return false;
    rest.remove_prefix(1);
    return true;
  }

  static constexpr std::string_view TakeWord(std::string_view& rest) {
    SkipSpace(rest);
    size_t size = 0;
    for (; size < rest.size(); ++size) {
      const char c = rest[size];
      if (!IsDigit(c) && c != '_' && !((c | 32) >= 'a' && (c | 32) <= 'z')) break;
    }
    if (size == 0) SignatureError("expected a word");
    const std::string_view word = rest.substr(0, size);
    rest.remove_prefix(size);
    return word;
  }

  static constexpr Kind KindOf(std::string_view word) {
    constexpr std::string_view kWords[] = {"int",   "float", "bool",    "str",
                                           "any",   "real",  "weights", "stored",
                                           "table", "mask",  "float32", "index"};
    for (int i = 0; i <= static_cast<int>(Kind::kIndex); ++i) {
      if (kWords[i] == word) return static_cast<Kind>(i);
    }
    SignatureError("unknown type");
    return Kind::kAny;
  }

  constexpr Term ParseTerm(std::string_view& rest) {
    Term term;
    do {
      const std::string_view word = TakeWord(rest);
      if (IsDigit(word[0])) {
        int number = 0;
        for (const char digit : word) number = number * 10 + (digit - '0');
        term.factor = static_cast<int16_t>(term.factor * number);
        continue;
      }
      if (FindName(word) < 0) names[num_names++] = word;
      if (term.names[1] >= 0) SignatureError("a product has at most two names");
      term.names[term.names[0] >= 0] = static_cast<int8_t>(FindName(word));
    } while (Take(rest, '*'));
    return term;
  }

  constexpr Shape ParseShape(std::string_view& rest) {
    Shape shape;
    const std::string_view start = rest;
    if (!Take(rest, '[')) SignatureError("expected a shape");
    int axes = 0;
    do {
      Dimension& dimension = shape.dimensions[shape.rank++];
      do {
        dimension.terms[dimension.num_terms++] = ParseTerm(rest);
      } while (Take(rest, '+'));
      if (!dimension.IsName()) shape.formula_names |= dimension.Names();
      axes += dimension.IsTwoAxes() ? 2 : 1;
    } while (Take(rest, ','));
    if (!Take(rest, ']')) SignatureError("expected ]");
    if (axes > kMaxRank) SignatureError("too many axes");
    shape.text = start.substr(0, start.size() - rest.size());
    return shape;
  }

  constexpr void ParseParameters(std::string_view& rest) {
    do {
      if (num_parameters == kMaxParameters) SignatureError("too many parameters");
      parameters[num_parameters] = ParseParameter(rest);
      ++num_parameters;
    } while (Take(rest, ','));
  }

  constexpr Parameter ParseParameter(std::string_view& rest) {
    Parameter parameter;
    parameter.name = TakeWord(rest);
    if (FindParameter(parameter.name) >= 0) SignatureError("two parameters share a name");
    if (!Take(rest, ':')) SignatureError("expected a colon");
    std::string_view word = TakeWord(rest);
    parameter.written = word == "mut";
    if (parameter.written) word = TakeWord(rest);
    parameter.kind = KindOf(word);
    if (parameter.IsTensor()) {
      do {
        parameter.shapes[parameter.num_shapes++] = ParseShape(rest);
      } while (Take(rest, '|'));
    }
    parameter.optional = Take(rest, '?');
    if (!Take(rest, '=')) return parameter;
    do {
      const int input = FindParameter(TakeWord(rest));
      if (input < 0 || !parameter.written) SignatureError("`=` joins an output to earlier inputs");
      parameter.may_equal |= 1u << input;
    } while (Take(rest, '|'));
    return parameter;
  }
};

}  // namespace ropewalk::adapter
