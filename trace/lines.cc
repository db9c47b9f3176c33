#include "trace/lines.h"

namespace gpumem::trace {

Lines::Lines(Input& input, size_t longest) : input_(input), longest_(longest) {
  const std::string_view start = input_.Peek(3);
  little_endian_ = start.starts_with("\xff\xfe");
  if (little_endian_ || start.starts_with("\xfe\xff")) {
    unit_size_ = 2;
    input_.Take(2);
  } else if (start == "\xef\xbb\xbf") {
    input_.Take(3);
  }
}

bool Lines::AppendNext(std::string& text) {
  for (std::string rest; within_line_; rest.clear()) within_line_ = !AppendRest(rest);
  if (!PeekUnit()) return false;
  ++number_;
  within_line_ = !AppendRest(text);
  return true;
}

bool Lines::AppendRest(std::string& text) {
  while (const std::optional<char32_t> unit = PeekUnit()) {
    if (*unit == '\r' || *unit == '\n') {
      input_.Take(unit_size_);
      if (*unit == '\r' && PeekUnit() == '\n') input_.Take(unit_size_);
      break;
    }
    if (text.size() > longest_) return false;
    if (unit_size_ == 1) {
      AppendBytes(text);
    } else {
      AppendUtf16(*unit, text);
    }
  }
  return true;
}

std::optional<char32_t> Lines::PeekUnit() {
  const std::string_view bytes = input_.Peek(unit_size_);
  if (bytes.size() < unit_size_) return std::nullopt;
  const char32_t first = static_cast<unsigned char>(bytes.front());
  const char32_t last = static_cast<unsigned char>(bytes.back());
  if (unit_size_ == 1) return first;
  return little_endian_ ? last << 8 | first : first << 8 | last;
}

void Lines::AppendBytes(std::string& text) {
  std::string_view bytes = input_.Peek(512);
  bytes = bytes.substr(0, bytes.find('\n'));
  text += input_.Take(bytes.substr(0, bytes.find('\r')).size());
}

void Lines::AppendUtf16(char32_t unit, std::string& text) {
  input_.Take(2);
  char32_t code = unit;
  if (const char32_t next = PeekUnit().value_or(0); unit >> 10 == 0x36 && next >> 10 == 0x37) {
    input_.Take(2);  // The second half of a surrogate pair.
    code = 0x10000 + ((unit & 0x3ff) << 10 | (next & 0x3ff));
  }
  if (code < 0x80) {
    text.push_back(static_cast<char>(code));
    return;
  }
  int following = 1;
  while (code >> (5 * following + 6) != 0) ++following;
  text.push_back(static_cast<char>(0xff80U >> following | code >> (6 * following)));
  while (following-- > 0) {
    text.push_back(static_cast<char>(0x80 | (code >> (6 * following) & 0x3f)));
  }
}

}  // namespace gpumem::trace
