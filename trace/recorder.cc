#include "trace/recorder.h"

#include <algorithm>
#include <cerrno>
#include <utility>

#include "absl/strings/str_cat.h"
#include "base/text.h"
#include "trace/failure_fields.h"

namespace gpumem::trace {
namespace {

void AppendNumber(std::string& bytes, uint64_t number) {
  for (; number >= 0x80; number >>= 7) bytes.push_back(static_cast<char>(number | 0x80));
  bytes.push_back(static_cast<char>(number));
}

constexpr uint64_t Flag(bool value) { return value ? 1 : 0; }

void WarnOfFailure(Log& log, std::string_view path, const absl::Status& reason) {
  log.Warning(absl::StrCat("cannot write the trace to ", Printable(path), " (", reason.message(),
                           "); the job continues without it"));
}

}  // namespace

std::unique_ptr<Recorder> Recorder::Open(const std::string& path, int pid, RecordedMode mode,
                                         const SiteTable& sites, Log& log, Bytes size_limit) {
  std::string header(kMagic);
  AppendNumber(header, kFormatVersion);
  AppendNumber(header, static_cast<uint64_t>(mode));
  const int callers_errno = errno;
  absl::StatusOr<TraceFile> file = TraceFile::Claim(path, pid, header);
  errno = callers_errno;
  if (!file.ok()) {
    WarnOfFailure(log, path, file.status());
    return nullptr;
  }
  if (file->path != path) {
    log.Warning(
        absl::StrCat(Printable(path), " is taken, so the trace goes to ", Printable(file->path)));
  }
  return std::unique_ptr<Recorder>(new Recorder(*std::move(file), Bytes::FromSize(header.size()),
                                                sites, log, std::min(size_limit, LargestFile())));
}

Recorder::Recorder(TraceFile file, Bytes written, const SiteTable& sites, Log& log,
                   Bytes size_limit)
    : file_(std::move(file)),
      sites_(sites),
      log_(log),
      size_limit_(size_limit),
      written_(written) {}

Recorder::~Recorder() {
  Put(Tag::kClosed, {});
  Flush();
}

void Recorder::Process(const Stamp& start) {
  const auto time = std::chrono::floor<std::chrono::milliseconds>(start.time.time_since_epoch());
  PutEvent(Tag::kProcess,
           {static_cast<uint64_t>(time.count()), UseText(start.run_id), UseText(start.host),
            static_cast<uint32_t>(start.pid), static_cast<uint32_t>(start.rank)});
}

void Recorder::Allocate(const Allocation& allocation) {
  if (std::exchange(stream_, allocation.stream) != allocation.stream) Put(Tag::kStream, {stream_});
  PutEvent(Tag::kAllocate, {UseAddress(allocation.device, allocation.address),
                            allocation.size.size(), UseOrigin(allocation.origin)});
}

void Recorder::Free(int device, Address address, SiteId statement) {
  PutEvent(Tag::kFree, {UseAddress(device, address), UseSite(statement)});
}

void Recorder::RecordStream(int device, Address address, uint64_t stream) {
  PutEvent(Tag::kRecordStream, {UseAddress(device, address), stream});
}

struct Recorder::FailureWriter {
  void Field(uint64_t number) { AppendNumber(fields, number); }
  void Field(int number) { Field(static_cast<uint64_t>(std::max(number, 0))); }
  void Field(bool flag) { Field(Flag(flag)); }
  void Field(Bytes size) { Field(std::max(size, Bytes()).size()); }
  void Field(std::chrono::milliseconds time) { Field(static_cast<uint64_t>(time.count())); }
  void Field(Neighbours neighbours) { Field(static_cast<uint64_t>(neighbours)); }
  void Field(const std::string& text) { Field(recorder.UseText(text)); }
  void Site(SiteId site) { Field(recorder.UseSite(site)); }
  void Length(size_t& length) { Field(length = std::min(length, kLongestList)); }

  Recorder& recorder;
  std::string fields;
};

// The job may die of it, so it goes out at once.
void Recorder::Failure(FailedRequest request) {
  UseDevice(request.device);
  FailureWriter writer{*this};
  writer.Field(UseOrigin(request.origin));
  FailureFields<FailureWriter>(writer).Visit(request);
  PutEvent(Tag::kFailure, {}, writer.fields);
  Flush();
}

void Recorder::Steps(size_t count) {
  PutEvent(Tag::kSteps, {count});
  Flush();
}

void Recorder::Backward(const Origin& origin) { PutEvent(Tag::kBackward, {UseOrigin(origin)}); }

void Recorder::OptimizerBegin(OptimizerId optimizer, const Origin& origin) {
  PutEvent(Tag::kOptimizerBegin, {optimizer, UseOrigin(origin)});
}

void Recorder::OptimizerEnd(OptimizerId optimizer, const Origin& origin, bool new_state) {
  PutEvent(Tag::kOptimizerEnd, {optimizer, UseOrigin(origin), Flag(new_state)});
}

void Recorder::ExplicitStep(const Origin& origin) {
  PutEvent(Tag::kExplicitStep, {UseOrigin(origin)});
}

void Recorder::Pause(const Origin& origin) { PutEvent(Tag::kPause, {UseOrigin(origin)}); }

void Recorder::Answer(uint32_t inquiry, const Holder& holder) {
  PutEvent(Tag::kHolder,
           {inquiry, Flag(holder.found), UseText(holder.text), UseText(holder.advice)});
}

void Recorder::Ignore(std::string_view file, int line) {
  PutEvent(Tag::kIgnore, {UseText(file), static_cast<uint64_t>(line)});
}

void Recorder::ExplicitOnly(std::string_view function) {
  PutEvent(Tag::kExplicitOnly, {UseText(function)});
}

void Recorder::Modules() {
  for (SiteId site = 0; site < site_numbers_.size(); ++site) {
    if (site_numbers_[site] == 0) continue;
    const std::string module = sites_.Describe(site).module;
    if (module.empty() || std::exchange(modules_[site], module) == module) continue;
    PutEvent(Tag::kModule, {site_numbers_[site], UseText(module)});
  }
}

void Recorder::Held(int device, Bytes held) {
  UseDevice(device);
  PutEvent(Tag::kHeld, {held.size()});
}

void Recorder::Usable(int device, Bytes usable) {
  UseDevice(device);
  PutEvent(Tag::kUsable, {usable.size()});
}

void Recorder::Put(Tag tag, std::initializer_list<uint64_t> fields) {
  buffer_.push_back(static_cast<char>(tag));
  for (const uint64_t field : fields) AppendNumber(buffer_, field);
}

void Recorder::PutEvent(Tag tag, std::initializer_list<uint64_t> fields, std::string_view more) {
  Put(tag, fields);
  buffer_ += more;
  const Bytes buffered = Bytes::FromSize(buffer_.size());
  if (!stopped_ && written_ + buffered >= size_limit_) {  // The last record needs one byte.
    buffer_.resize(whole_events_);
    Put(Tag::kFull, {});
    Flush();
    if (std::exchange(stopped_, true)) return;
    log_.Warning(absl::StrCat("the trace ", Printable(file_.path), " has reached its limit of ",
                              Format(size_limit_), "; the job continues without it"));
  } else if (buffered >= kBufferSize) {
    Flush();
  }
  whole_events_ = buffer_.size();
}

void Recorder::Flush() {
  if (!stopped_) {
    const absl::Status status = file_.file.Append(buffer_);
    written_ += Bytes::FromSize(buffer_.size());
    stopped_ = !status.ok();
    if (stopped_) WarnOfFailure(log_, file_.path, status);
  }
  buffer_.clear();
  whole_events_ = 0;
}

void Recorder::UseDevice(int device) {
  if (std::exchange(device_, device) != device) Put(Tag::kDevice, {static_cast<uint64_t>(device)});
}

uint64_t Recorder::UseAddress(int device, Address address) {
  UseDevice(device);
  return Fold(address.value() - std::exchange(address_, address).value());
}

uint64_t Recorder::UseOrigin(const Origin& origin) {
  if (origin.thread != thread_ || origin.in_backward != in_backward_) {
    thread_ = origin.thread;
    in_backward_ = origin.in_backward;
    Put(Tag::kThread, {thread_, Flag(in_backward_)});
  }
  if (std::exchange(grad_enabled_, origin.grad_enabled) != origin.grad_enabled) {
    Put(Tag::kGradMode, {grad_enabled_ ? 1 + Flag(*grad_enabled_) : 0});
  }
  return UseSite(origin.site);
}

uint64_t Recorder::UseSite(SiteId site) {
  if (site == kUnknownSite) return 0;
  if (site >= site_numbers_.size()) site_numbers_.resize(site + 1);
  if (site_numbers_[site] != 0) return site_numbers_[site];

  std::vector<Frame> stack = sites_.Describe(site).stack;
  if (stack.size() > kDeepestStack) stack.resize(kDeepestStack);
  std::string frames;
  for (const Frame& frame : stack) AppendNumber(frames, UseFrame(frame));
  Put(Tag::kSite, {stack.size()});
  buffer_ += frames;
  return site_numbers_[site] = ++site_count_;
}

uint64_t Recorder::UseFrame(const Frame& frame) {
  const uint64_t file = UseText(frame.file);
  const uint64_t function = UseText(frame.function);
  const auto [entry, is_new] =
      frames_.try_emplace({file, function, frame.line}, frames_.size() + 1);
  if (is_new) {
    Put(Tag::kFrame, {file, function, static_cast<uint32_t>(frame.line), Flag(frame.own_code)});
  }
  return entry->second;
}

uint64_t Recorder::UseText(std::string_view text) {
  text = text.substr(0, kLongestText);
  if (const auto known = texts_.find(text); known != texts_.end()) return known->second;
  Put(Tag::kText, {text.size()});
  buffer_ += text;
  return texts_.emplace(text, texts_.size() + 1).first->second;
}

}  // namespace gpumem::trace
