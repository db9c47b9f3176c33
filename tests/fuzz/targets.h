// The fuzz targets. Each takes any bytes, and aborts if a property of its parser does not hold.

#pragma once

#include <string_view>

namespace gpumem::fuzz {

void FuzzElf(std::string_view input);
void FuzzMessages(std::string_view input);
void FuzzReports(std::string_view input);
void FuzzSettings(std::string_view input);
void FuzzTraces(std::string_view input);

}  // namespace gpumem::fuzz
