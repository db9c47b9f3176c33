#pragma once

#include <cstdint>
#include <optional>
#include <string>

#include "trace/input.h"

namespace gpumem::trace {

// Lines of text that end in LF, CRLF or CR. A byte-order mark is dropped, and if it is UTF-16's,
// the text becomes UTF-8. Throws BadTrace.
class Lines {
 public:
  Lines(Input& input, size_t longest);

  // That of the line last read, from 1.
  int64_t number() const { return number_; }

  // Adds the next line to `text`, but stops once that is over `longest`, and the next call
  // passes over the rest. False at the end.
  bool AppendNext(std::string& text);

 private:
  // Whether it came to the line's end.
  bool AppendRest(std::string& text);
  std::optional<char32_t> PeekUnit();
  // These take some of the line, and nothing of its end.
  void AppendBytes(std::string& text);
  void AppendUtf16(char32_t unit, std::string& text);

  Input& input_;
  const size_t longest_;
  size_t unit_size_ = 1;
  bool little_endian_ = false;
  int64_t number_ = 0;
  bool within_line_ = false;
};

}  // namespace gpumem::trace
