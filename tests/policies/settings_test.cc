#include "policies/settings.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <string>
#include <utility>
#include <vector>

#include "policies/amount.h"

namespace gpumem {
namespace {

using testing::AllOf;
using testing::ElementsAre;
using testing::FieldsAre;
using testing::HasSubstr;

absl::StatusOr<Settings> Parse(std::vector<const char*> environment) {
  environment.push_back(nullptr);
  return ParseSettings(environment.data());
}

std::string ErrorOf(const absl::Status& status) { return std::string(status.message()); }

TEST(Amount, ReadsTheFormsThatPeopleType) {
  for (const char* text : {"20GiB", "20GB", "20G", "20 g", "20gi", " '20GiB' ", "\"20G\"\r",
                           "20480M", "21474836480", "25%", "25 %", "0.25", ".25"}) {
    const absl::StatusOr<Amount> amount = Amount::Parse(text);
    ASSERT_TRUE(amount.ok()) << text;
    EXPECT_EQ(amount->Of(GiB(80)), GiB(20)) << text;
  }
  EXPECT_EQ(Amount::Parse("1.5GiB")->Of(GiB(80)), MiB(1536));
  EXPECT_EQ(Amount::Parse("1.0")->Of(GiB(80)), GiB(80));
  EXPECT_TRUE(Amount::Parse("0")->is_zero());
}

TEST(Amount, NamesTheCauseOfARefusal) {
  const std::vector<std::pair<const char*, const char*>> cases = {
      {"1", "ambiguous"}, {"20", "ambiguous"}, {"1.5", "needs a unit"}, {"101%", "whole"},
      {"-1G", "number"},  {"", "number"},      {"1.2.3G", "number"},    {"20 parsecs", "unit"},
      {"1,5G", "comma"},  {"1e9", "unit"},     {"1001T", "large"}};
  for (const auto& [text, cause] : cases) {
    const std::string error = ErrorOf(Amount::Parse(text).status());
    EXPECT_THAT(error.substr(0, error.find(';')), HasSubstr(cause)) << text;
    EXPECT_THAT(error, HasSubstr("20GiB")) << text;
  }
}

TEST(Settings, DefaultToReplacingAndGrowing) {
  const auto settings = Parse({"PATH=/bin", "GPUMEM_MODE=", "GPUMEM_POLICY=  "});
  EXPECT_EQ(settings->mode, Mode::kReplace);
  EXPECT_EQ(settings->policy->Name(), "grow");
  EXPECT_EQ(settings->policy->Floor({GiB(80)}), Bytes());
  EXPECT_EQ(settings->log_level, LogLevel::kInfo);
  EXPECT_TRUE(settings->warnings.empty());
}

TEST(Settings, IgnoreCaseQuotesAndLineEndsExceptThatPathsKeepTheirCase) {
  const auto settings = Parse({"GPUMEM_POLICY='Reserve: 50%'\r", "GPUMEM_LOG_LEVEL= DEBUG",
                               "GPUMEM_LOG=\"/Logs/a=b.txt\"\r", "GPUMEM_STRICT=1"});
  EXPECT_EQ(settings->policy->Name(), "reserve:50%");
  EXPECT_EQ(settings->policy->Floor({GiB(80)}), GiB(40));
  EXPECT_EQ(settings->log_level, LogLevel::kDebug);
  EXPECT_EQ(settings->log_path, "/Logs/a=b.txt");
  EXPECT_TRUE(settings->strict);
}

TEST(Settings, ABadValueNamesTheVariableAndTheAcceptedForms) {
  EXPECT_THAT(ErrorOf(Parse({"GPUMEM_MODE=on\n\x1b"}).status()),
              AllOf(HasSubstr("GPUMEM_MODE: 'on\\x0a\\x1b'"), HasSubstr("replace, observe, off")));
  EXPECT_THAT(ErrorOf(Parse({"GPUMEM_POLICY=reserve"}).status()),
              AllOf(HasSubstr("GPUMEM_POLICY"), HasSubstr("reserve:AMOUNT")));
  EXPECT_THAT(ErrorOf(Parse({"GPUMEM_MAX_STEPS=0"}).status()), HasSubstr("positive number"));
}

TEST(Settings, ALimitIsAnAmountAboveZero) {
  EXPECT_EQ(Parse({"GPUMEM_LIMIT= '25%' "})->limit->Of(GiB(80)), GiB(20));
  EXPECT_FALSE(Parse({"GPUMEM_LIMIT=None"})->limit);
  for (const char* zero : {"GPUMEM_LIMIT=0", "GPUMEM_LIMIT=0GiB", "GPUMEM_LIMIT=0.0"}) {
    EXPECT_THAT(ErrorOf(Parse({zero}).status()),
                AllOf(HasSubstr("GPUMEM_LIMIT: "), HasSubstr("above zero")));
  }
  EXPECT_THAT(ErrorOf(Parse({"GPUMEM_LIMIT=20"}).status()), HasSubstr("ambiguous"));
}

TEST(Settings, AHeadroomOfZeroIsNone) {
  EXPECT_EQ(Parse({"GPUMEM_HEADROOM=512m"})->headroom->Of(GiB(80)), MiB(512));
  EXPECT_FALSE(Parse({"GPUMEM_HEADROOM=0"})->headroom);
  EXPECT_THAT(ErrorOf(Parse({"GPUMEM_HEADROOM=lots"}).status()),
              AllOf(HasSubstr("GPUMEM_HEADROOM: "), HasSubstr("20GiB")));
}

TEST(Settings, AreEchoedAsTheyWereRead) {
  const auto settings =
      Parse({"GPUMEM_POLICY=Hold_Peak", "GPUMEM_LIMIT=0.5", "GPUMEM_HEADROOM=1024 mb"});
  EXPECT_EQ(DescribeMemorySettings(*settings, GiB(80)),
            "policy hold-peak, limit 50% (40 GiB), headroom 1 GiB");
}

TEST(Settings, AStepIsFoundUnaidedOrMarkedOrEndsAtAFunction) {
  EXPECT_EQ(Parse({"GPUMEM_STEP=Auto"})->step.kind, StepSetting::Kind::kAuto);
  EXPECT_EQ(Parse({"GPUMEM_STEP='MANUAL'"})->step.kind, StepSetting::Kind::kManual);
  const StepSetting step = Parse({"GPUMEM_STEP= Trainer.training_step\r"})->step;
  EXPECT_EQ(step.kind, StepSetting::Kind::kFunction);
  EXPECT_EQ(step.function, "Trainer.training_step");
  for (const char* bad : {"GPUMEM_STEP=10", "GPUMEM_STEP=step()", "GPUMEM_STEP=a b"}) {
    EXPECT_THAT(ErrorOf(Parse({bad}).status()), HasSubstr("auto, manual, or the name")) << bad;
  }
}

TEST(Settings, IgnoreTakesFilesWithOptionalLines) {
  EXPECT_THAT(Parse({"GPUMEM_IGNORE=Buffer.py:41, rl/*.py,,"})->ignore,
              ElementsAre(FieldsAre("Buffer.py", 41), FieldsAre("rl/*.py", std::nullopt)));
  for (const char* bad : {"GPUMEM_IGNORE=a.py:", "GPUMEM_IGNORE=a.py:0", "GPUMEM_IGNORE=a.py,:3"}) {
    EXPECT_THAT(ErrorOf(Parse({bad}).status()), HasSubstr("FILE or FILE:LINE")) << bad;
  }
}

TEST(Settings, ObservingDropsTheLimitAndTheHeadroomAndSaysSo) {
  const auto settings = Parse({"GPUMEM_LIMIT=1G", "GPUMEM_MODE=observe", "GPUMEM_HEADROOM=1G"});
  EXPECT_THAT(settings->warnings, ElementsAre(HasSubstr("GPUMEM_LIMIT has no effect"),
                                              HasSubstr("GPUMEM_HEADROOM has no effect")));
  EXPECT_FALSE(settings->limit || settings->headroom);
}

TEST(Settings, AnUnknownNameGetsTheNearestKnownOne) {
  EXPECT_THAT(
      Parse({"GPUMEM_POLCY=grow", "gpumem_log_level=info"})->warnings,
      ElementsAre(HasSubstr("nearest is GPUMEM_POLICY"), HasSubstr("nearest is GPUMEM_LOG_LEVEL")));
}

TEST(Settings, APolicyThatTheModeCannotHonourGetsAWarning) {
  EXPECT_THAT(Parse({"GPUMEM_POLICY=reserve:1G", "GPUMEM_MODE=observe"})->warnings,
              ElementsAre(HasSubstr("GPUMEM_POLICY has no effect")));
}

}  // namespace
}  // namespace gpumem
