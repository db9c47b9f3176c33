// Checked access to the members of one event. RapidJSON parses them, since a large job has ten
// million.

#pragma once

#include <rapidjson/document.h>

#include <cmath>
#include <cstdint>
#include <exception>
#include <optional>
#include <string_view>
#include <vector>

#include "absl/functional/function_ref.h"
#include "base/units.h"
#include "diagnosis/findings.h"

namespace gpumem::cli::report {

// A member is missing, or is not what its name promises.
class BadEvent : public std::exception {};

// A member that is null counts as missing, and a whole number may be written as 1.0: both come of a
// pass through a data frame. Texts last as long as the value. Everything throws BadEvent.
class Fields {
 public:
  explicit Fields(const rapidjson::Value& object) : object_(&object) {
    if (!object.IsObject()) throw BadEvent();
  }

  bool Has(std::string_view name) const { return Find(name) != nullptr; }

  std::string_view Text(std::string_view name) const {
    return TextOf(Get(name, &rapidjson::Value::IsString));
  }
  std::string_view TextOrEmpty(std::string_view name) const { return Has(name) ? Text(name) : ""; }

  bool Flag(std::string_view name) const { return Get(name, &rapidjson::Value::IsBool).GetBool(); }

  double Real(std::string_view name) const {
    const double number = Get(name, &rapidjson::Value::IsNumber).GetDouble();
    if (std::abs(number) > kLargest) throw BadEvent();
    return number;
  }
  int64_t Count(std::string_view name) const {
    const double number = Real(name);
    if (number < 0) throw BadEvent();
    return static_cast<int64_t>(number);
  }
  int Integer(std::string_view name) const {
    const double number = Real(name);
    if (number < INT32_MIN || number > INT32_MAX) throw BadEvent();
    return static_cast<int>(number);
  }
  // A request can be absurd, so a size is never refused for being large.
  Bytes Size(std::string_view name) const {
    const double number = Get(name, &rapidjson::Value::IsNumber).GetDouble();
    if (number < 0) throw BadEvent();
    return Bytes(static_cast<int64_t>(std::min(number, kLargest)));
  }
  Bytes SizeOrZero(std::string_view name) const { return Has(name) ? Size(name) : Bytes(); }

  Fields Object(std::string_view name) const {
    return Fields(Get(name, &rapidjson::Value::IsObject));
  }
  // Empty if it is missing.
  std::vector<Fields> List(std::string_view name) const {
    std::vector<Fields> items;
    if (!Has(name)) return items;
    for (const auto& item : Get(name, &rapidjson::Value::IsArray).GetArray()) {
      items.emplace_back(item);
    }
    return items;
  }
  std::vector<std::string_view> Names() const {
    std::vector<std::string_view> names;
    for (const auto& member : object_->GetObject()) names.push_back(TextOf(member.name));
    return names;
  }

 private:
  // Up to here a double is exact, and a sum of many cannot overflow.
  static constexpr double kLargest = 0x1p52;

  static std::string_view TextOf(const rapidjson::Value& text) {
    return {text.GetString(), text.GetStringLength()};
  }

  const rapidjson::Value* Find(std::string_view name) const {
    for (const auto& member : object_->GetObject()) {
      if (TextOf(member.name) == name) return member.value.IsNull() ? nullptr : &member.value;
    }
    return nullptr;
  }

  const rapidjson::Value& Get(std::string_view name, bool (rapidjson::Value::*is)() const) const {
    const rapidjson::Value* value = Find(name);
    if (value == nullptr || !(value->*is)()) throw BadEvent();
    return *value;
  }

  const rapidjson::Value* object_;
};

enum class Parsed { kEvent, kOtherJson, kNotJson };

// Calls `read` if `json` is one object within the limits of docs/summary.md. It is kOtherJson if it
// is beyond them, or `read` throws BadEvent.
Parsed ParseEvent(std::string_view json, absl::FunctionRef<void(const Fields&)> read);

Phase ReadPhase(std::string_view name);
Frame ReadFrame(const Fields& frame);

}  // namespace gpumem::cli::report
