#include "trace/recording_reader.h"

#include <algorithm>
#include <array>
#include <limits>
#include <utility>

#include "absl/strings/str_cat.h"
#include "trace/block_names.h"
#include "trace/failure_fields.h"
#include "trace/format.h"

namespace gpumem::trace {
namespace {

// For texts, frames and sites. A few bytes can stand for much, since each refers to the others.
constexpr Bytes kLargestTables = GiB(4);

// Sums of thousands of these must not overflow.
constexpr uint64_t kLargestFigure = uint64_t{1} << 50;

class CutOff : public std::exception {};

class RecordingReader {
 public:
  RecordingReader(Input& input, EventSink sink, SiteTable* sites)
      : input_(input), sink_(sink), sites_(sites) {}

  // These throw CutOff if the file ends too soon.
  RecordedMode ReadHeader() {
    input_.Take(kMagic.size());
    const uint64_t version = Number();
    if (version == 0) Refuse("there is no version 0");
    if (version > kFormatVersion) {
      throw NewerTrace(absl::StrCat("the trace has format version ", version,
                                    ", and this gpumem (" GPUMEM_VERSION ") reads version ",
                                    kFormatVersion,
                                    "; use the gpumem that wrote it, or a later one"));
    }
    const bool observed = Flag();
    sink_({.kind = Kind::kStart, .observed = observed});
    return observed ? RecordedMode::kObserve : RecordedMode::kReplace;
  }

  // Returns the last one's tag.
  Tag ReadRecords() {
    while (true) {
      record_offset_ = input_.offset();
      const auto tag = static_cast<Tag>(Take(1).front());
      if (tag != Tag::kClosed && tag != Tag::kFull) {
        ReadRecord(tag);
      } else if (input_.Peek(1).empty()) {
        return tag;
      } else {
        Refuse("data follows the last record");
      }
    }
  }

 private:
  using Kind = Event::Kind;

  struct FrameRecord {
    size_t file = 0;
    size_t function = 0;
    int line = 0;
    bool own_code = false;
  };

  [[noreturn]] void Refuse(std::string_view problem) const {
    throw BadTrace(absl::StrCat("the trace is damaged at byte ", record_offset_, ": ", problem));
  }

  std::string_view Take(size_t count) {
    const std::string_view bytes = input_.Take(count);
    if (bytes.size() < count) throw CutOff();
    return bytes;
  }

  uint64_t Number(uint64_t largest = std::numeric_limits<uint64_t>::max()) {
    uint64_t value = 0;
    for (int shift = 0; shift < 64; shift += 7) {
      const auto byte = static_cast<uint8_t>(Take(1).front());
      value |= uint64_t{byte & 0x7fU} << shift;
      if (value > largest) break;
      if (byte < 0x80) return value;
    }
    Refuse("a number is out of range");
  }

  bool Flag() { return Number(1) == 1; }
  int SmallNumber() { return static_cast<int>(Number(std::numeric_limits<int>::max())); }
  Bytes Size() { return Bytes::FromSize(Number()); }
  Bytes Figure() { return Bytes::FromSize(std::min(Number(), kLargestFigure)); }
  const std::string& Text() { return texts_[Number(texts_.size() - 1)]; }
  Origin ReadOrigin() {
    return {site_ids_[Number(site_ids_.size() - 1)], thread_, in_backward_, grad_enabled_};
  }
  DeviceAddress ReadAddress() { return {device_, address_ += Unfold(Number())}; }

  void Emit(Event event) {
    event.device = device_;
    event.position = ++events_;
    sink_(event);
  }

  // Braced lists are evaluated in order, so those below follow the order of the file.
  void ReadRecord(Tag tag) {
    switch (tag) {
      case Tag::kText:
        Charge(sizeof(std::string) + texts_.emplace_back(Take(Number(kLongestText))).size());
        break;
      case Tag::kFrame:
        ReadFrame();
        break;
      case Tag::kSite:
        ReadSite();
        break;
      case Tag::kDevice:
        device_ = static_cast<int>(Number(kDeviceLimit - 1));
        break;
      case Tag::kStream:
        stream_ = Number();
        break;
      case Tag::kThread:
        thread_ = Number();
        in_backward_ = Flag();
        break;
      case Tag::kAllocate:
        ReadAllocation();
        break;
      case Tag::kFree:
        EmitIfLive(blocks_.Remove(ReadAddress()), Kind::kFree);
        break;
      case Tag::kRecordStream:
        EmitIfLive(blocks_.Find(ReadAddress()), Kind::kRecordStream);
        break;
      case Tag::kSteps:
        Emit({.kind = Kind::kSteps, .count = SmallNumber()});
        break;
      case Tag::kBackward:
        Emit({.kind = Kind::kBackward, .origin = ReadOrigin()});
        break;
      case Tag::kOptimizerBegin:
        ReadOptimizerCall(Kind::kOptimizerBegin);
        break;
      case Tag::kOptimizerEnd:
        ReadOptimizerCall(Kind::kOptimizerEnd);
        break;
      case Tag::kExplicitStep:
        Emit({.kind = Kind::kExplicitStep, .origin = ReadOrigin()});
        break;
      case Tag::kPause:
        Emit({.kind = Kind::kPause, .origin = ReadOrigin()});
        break;
      case Tag::kGradMode: {
        const uint64_t mode = Number(2);
        grad_enabled_ = mode == 0 ? std::nullopt : std::optional(mode == 2);
        break;
      }
      case Tag::kFailure:
        ReadFailure();
        break;
      case Tag::kProcess:
        ReadProcess();
        break;
      case Tag::kModule:
        ReadModule();
        break;
      case Tag::kIgnore: {
        const std::string& file = Text();
        Emit({.kind = Kind::kIgnore, .count = SmallNumber(), .text = file});
        break;
      }
      case Tag::kExplicitOnly:
        Emit({.kind = Kind::kExplicitOnly, .text = Text()});
        break;
      case Tag::kHolder:
        Emit({.kind = Kind::kHolder,
              .count = SmallNumber(),
              .found = Flag(),
              .text = Text(),
              .advice = Text()});
        break;
      case Tag::kHeld:
        Emit({.kind = Kind::kHeld, .size = Figure()});
        break;
      case Tag::kUsable:
        Emit({.kind = Kind::kUsable, .size = Figure()});
        break;
      default:
        ReadMark(tag);
    }
  }

  void ReadMark(Tag tag) {
    static constexpr std::array<std::pair<Tag, Kind>, 6> kMarks = {{
        {Tag::kProgramEnd, Kind::kProgramEnd},
        {Tag::kStop, Kind::kStop},
        {Tag::kOptimizerMade, Kind::kOptimizerMade},
        {Tag::kLaunch, Kind::kLaunch},
        {Tag::kCompile, Kind::kCompile},
        {Tag::kHolderFinder, Kind::kHolderFinder},
    }};
    const auto* mark = std::ranges::find(kMarks, tag, &std::pair<Tag, Kind>::first);
    if (mark == kMarks.end()) Refuse(absl::StrCat("no record has the tag ", static_cast<int>(tag)));
    Emit({.kind = mark->second});
  }

  struct FailureReader {
    void Field(int& number) const { number = reader.SmallNumber(); }
    void Field(bool& flag) const { flag = reader.Flag(); }
    void Field(Bytes& size) const { size = reader.Figure(); }
    void Field(std::chrono::milliseconds& time) const {
      time = std::chrono::milliseconds(reader.Number(kLargestFigure));
    }
    void Field(Neighbours& neighbours) const {
      neighbours =
          static_cast<Neighbours>(reader.Number(static_cast<int>(Neighbours::kUnavailable)));
    }
    void Field(std::string& text) const { text = reader.Text(); }
    void Site(SiteId& site) const { site = reader.ReadOrigin().site; }
    void Length(size_t& length) const { length = reader.Number(kLongestList); }

    RecordingReader& reader;
  };

  void ReadFailure() {
    FailedRequest request{.device = device_, .origin = ReadOrigin()};
    FailureReader fields{*this};
    FailureFields<FailureReader>(fields).Visit(request);
    Emit({.kind = Kind::kFailure, .failure = &request});
  }

  void ReadProcess() {
    constexpr uint64_t kLatest = uint64_t{1} << 43;  // What the clock's nanoseconds can hold.
    const std::chrono::system_clock::time_point time{std::chrono::milliseconds(Number(kLatest))};
    const Stamp stamp{time, Text(), Text(), SmallNumber(), static_cast<int>(Number(UINT32_MAX))};
    Emit({.kind = Kind::kProcess, .process = &stamp});
  }

  void ReadModule() {
    const SiteId site = ReadOrigin().site;
    const std::string& name = Text();
    if (sites_ != nullptr && site != kUnknownSite) sites_->AddModule(site, name);
  }

  void Charge(size_t size) {
    tables_ += Bytes::FromSize(size);
    if (tables_ <= kLargestTables) return;
    throw BadTrace(absl::StrCat("the trace's stacks need more than ", Format(kLargestTables),
                                " of memory (at byte ", record_offset_, ")"));
  }

  void ReadFrame() {
    const FrameRecord frame{Number(texts_.size() - 1), Number(texts_.size() - 1),
                            static_cast<int>(Number(UINT32_MAX)), Flag()};
    Charge(sizeof(Frame) + texts_[frame.file].size() + texts_[frame.function].size());
    frames_.push_back(frame);
  }

  void ReadSite() {
    Charge(sizeof(SiteId));
    std::vector<Frame> stack;
    for (uint64_t depth = Number(kDeepestStack); depth > 0; --depth) {
      const FrameRecord& frame = frames_[Number(frames_.size() - 1)];
      Charge(sizeof(void*));
      if (sites_ == nullptr) continue;
      stack.push_back({texts_[frame.file], texts_[frame.function], frame.line, frame.own_code});
    }
    site_ids_.push_back(sites_ == nullptr ? kUnknownSite : sites_->Intern(stack));
  }

  void ReadAllocation() {
    const DeviceAddress address = ReadAddress();
    Event event{.kind = Kind::kAllocate, .size = Size(), .stream = stream_, .origin = ReadOrigin()};
    // An address that is handed out again was freed, even if the recorder was not told.
    if (const auto stale = blocks_.Remove(address)) Emit({.kind = Kind::kFree, .block = *stale});
    event.block = *blocks_.Add(address);
    Emit(event);
  }

  // The recorder keeps no list of blocks, so it also records those that it never saw allocated.
  void EmitIfLive(std::optional<BlockId> block, Kind kind) {
    Event event{.kind = kind, .block = block.value_or(0)};
    if (kind == Kind::kFree) {
      event.origin.site = ReadOrigin().site;
    } else {
      event.stream = Number();
    }
    if (block) Emit(event);
  }

  void ReadOptimizerCall(Kind kind) {
    const OptimizerId optimizer = Number();
    Emit({.kind = kind,
          .origin = ReadOrigin(),
          .optimizer = optimizer,
          .new_state = kind == Kind::kOptimizerEnd && Flag()});
  }

  Input& input_;
  EventSink sink_;
  SiteTable* const sites_;
  size_t record_offset_ = 0;
  int64_t events_ = 0;
  Bytes tables_;

  // Number 0 of each is the empty one.
  std::vector<std::string> texts_ = {""};
  std::vector<FrameRecord> frames_ = std::vector<FrameRecord>(1);
  std::vector<SiteId> site_ids_ = {kUnknownSite};

  int device_ = 0;
  uint64_t stream_ = 0;
  uint64_t thread_ = 0;
  bool in_backward_ = false;
  std::optional<bool> grad_enabled_;
  uint64_t address_ = 0;
  BlockAddresses blocks_;
};

}  // namespace

Description ReadRecording(Input& input, EventSink sink, SiteTable* sites) {
  Description description{.format = "gpumem", .position_unit = "event"};
  try {
    RecordingReader reader(input, sink, sites);
    if (reader.ReadHeader() == RecordedMode::kObserve) {
      description.notes.emplace_back(
          "recorded in observe mode, where a tensor has the size of PyTorch's block and "
          "record_stream is not seen");
    }
    if (reader.ReadRecords() == Tag::kFull) {
      description.stops_early = true;
      description.notes.emplace_back("the trace reached its size limit before the job ended");
    }
  } catch (const CutOff&) {
    description.stops_early = true;
    description.notes.emplace_back(
        "the trace is cut off, as when its process was killed or is still running; it is replayed "
        "up to the cut");
  }
  return description;
}

}  // namespace gpumem::trace
