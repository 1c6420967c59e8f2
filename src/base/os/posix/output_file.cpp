#include "base/os/output_file.h"

#include <fcntl.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>
#ifdef __APPLE__
#include <sys/acl.h>
#else
#include <linux/limits.h>
#include <sys/xattr.h>
#endif

#include <algorithm>
#include <cstdio>
#include <tuple>

#include "base/fail.h"

namespace pumice::os {
namespace {

namespace fs = std::filesystem;

constexpr mode_t kOwnerOnly = 0600;
constexpr mode_t kUsual = 0666;  // less the umask

void require(bool succeeded, const fs::path& path) {
  if (!succeeded) fail("cannot write {}: {}", path.string(), last_error());
}

bool write_all(int descriptor, std::string_view bytes) {
  while (!bytes.empty()) {
    const ssize_t count = ::write(descriptor, bytes.data(), bytes.size());
    if (count < 0 && errno != EINTR) return false;
    bytes.remove_prefix(std::max<ssize_t>(count, 0));
  }
  return true;
}

fs::path folder_of(const fs::path& path) {
  return path.has_parent_path() ? path.parent_path() : ".";
}

// /dev/stdout leads to one. Opening that anew would lose its position, and with it `>>`.
bool names_own_descriptor(const fs::path& path) {
  std::error_code ignored;
  return fs::equivalent(folder_of(path), "/dev/fd", ignored) &&
         path.filename().native().find_first_of("0123456789") == 0 &&
         fs::exists(fs::symlink_status(path, ignored));
}

// Even where the last link leads to nothing yet.
fs::path after_links(fs::path path) {
  constexpr int kMostLinks = 40;
  std::error_code ignored;
  for (int i = 0; i < kMostLinks && fs::is_symlink(path, ignored); ++i) {
    if (names_own_descriptor(path)) break;
    path = folder_of(path) / fs::read_symlink(path, ignored);
  }
  return path;
}

bool is_stream(const fs::path& target) {
  std::error_code ignored;
  return names_own_descriptor(target) || fs::is_other(target, ignored);
}

std::string path_of(const Descriptor& descriptor) {
  return fmt::format("/proc/self/fd/{}", *descriptor);
}

#ifdef __APPLE__
Descriptor open_nameless(const fs::path& /*folder*/, mode_t /*mode*/) { return Descriptor(); }

bool take_access_list(int descriptor, const fs::path& old) {
  acl_t list = acl_get_file(old.c_str(), ACL_TYPE_EXTENDED);
  if (!list) return true;
  const bool is_taken = acl_set_fd_np(descriptor, list, ACL_TYPE_EXTENDED) == 0;
  acl_free(list);
  return is_taken;
}
#else
Descriptor open_nameless(const fs::path& folder, mode_t mode) {
  return Descriptor(open(folder.c_str(), O_TMPFILE | O_RDWR | O_CLOEXEC, mode));
}

// With such a list, the mode's bits for the group are only a bound on the list's entries.
bool take_access_list(int descriptor, const fs::path& old) {
  constexpr const char* kName = "system.posix_acl_access";
  std::string list(XATTR_SIZE_MAX, '\0');
  const ssize_t size = getxattr(old.c_str(), kName, list.data(), list.size());
  if (size >= 0) return fsetxattr(descriptor, kName, list.data(), size, 0) == 0;
  fremovexattr(descriptor, kName);  // It may have the folder's default.
  return true;
}
#endif

// Another group than the old one must not gain its rights.
void take_permissions(int descriptor, const fs::path& path, const struct stat& old) {
  const bool has_group = fchown(descriptor, old.st_uid, old.st_gid) == 0 ||
                         fchown(descriptor, static_cast<uid_t>(-1), old.st_gid) == 0;
  fchmod(descriptor, old.st_mode & (has_group && take_access_list(descriptor, path) ? 0777 : 0707));
}

}  // namespace

OutputFile::OutputFile(fs::path path, Purpose purpose) : path_(std::move(path)), purpose_(purpose) {
  const fs::path target = after_links(path_);
  if (names_own_descriptor(target)) {
    std::fflush(nullptr);
    descriptor_ = Descriptor::duplicate(std::stoi(target.filename()));
  } else if (is_stream(target)) {
    descriptor_ = Descriptor(open(target.c_str(), O_WRONLY | O_CLOEXEC));
  } else {
    target_ = target;
    open_beside_target();
  }
  require(bool(descriptor_), path_);
}

void OutputFile::open_beside_target() {
  struct stat old = {};
  const bool exists = stat(target_.c_str(), &old) == 0;
  require(exists || errno == ENOENT, path_);
  if (S_ISDIR(old.st_mode) || !target_.has_filename())
    fail("cannot write {}: it is a folder", path_.string());
  const bool inherits = exists && purpose_ == Purpose::UserFile;
  // A rename would replace even a file that is marked read-only.
  require(!inherits || access(target_.c_str(), W_OK) == 0, path_);

  const mode_t mode = exists || purpose_ != Purpose::UserFile ? kOwnerOnly : kUsual;
  // With no name, nothing is left even if the process is killed. Not all file systems allow that.
  descriptor_ = open_nameless(folder_of(target_), mode);
  if (!descriptor_ || access(path_of(descriptor_).c_str(), F_OK) != 0) {
    const fs::path partial = hidden_name();
    descriptor_ = Descriptor(open(partial.c_str(), O_CREAT | O_EXCL | O_RDWR | O_CLOEXEC, mode));
    if (descriptor_) partial_ = partial;
  }
  // Where this fails, the file system has no modes, or the file stays its owner's alone.
  if (descriptor_ && inherits) take_permissions(*descriptor_, target_, old);
}

OutputFile::~OutputFile() {
  if (!partial_.empty()) unlink(partial_.c_str());
}

void OutputFile::write(std::initializer_list<std::string_view> parts) {
  for (const std::string_view part : parts) require(write_all(*descriptor_, part), path_);
}

void OutputFile::finish() {
  if (descriptor_ && !target_.empty()) {
    // Some file systems report a full disk only here.
    require(purpose_ == Purpose::CheckedCache || fsync(*descriptor_) == 0 || errno == EINVAL,
            path_);
    if (partial_.empty()) {
      const fs::path partial = hidden_name();
      require(linkat(AT_FDCWD, path_of(descriptor_).c_str(), AT_FDCWD, partial.c_str(),
                     AT_SYMLINK_FOLLOW) == 0,
              path_);
      partial_ = partial;
    }
  }
  descriptor_ = Descriptor();
}

void OutputFile::commit() {
  finish();
  require(target_.empty() || rename(partial_.c_str(), target_.c_str()) == 0, path_);
  partial_.clear();
}

bool is_pipe_or_device(const fs::path& path) { return is_stream(after_links(path)); }

void create_private_folder(const fs::path& folder) {
  std::error_code ignored;
  if (folder.empty() || fs::is_directory(folder, ignored)) return;
  create_private_folder(folder.parent_path());
  if (mkdir(folder.c_str(), S_IRWXU) != 0 && errno != EEXIST)
    fail("cannot create the folder {}: {}", folder.string(), last_error());
}

LogFile::LogFile(fs::path path)
    : path_(std::move(path)),
      descriptor_(open(path_.c_str(), O_RDWR | O_APPEND | O_CREAT | O_CLOEXEC, kUsual)) {
  require(descriptor_ && flock(*descriptor_, LOCK_EX) == 0, path_);
}

void LogFile::append(std::string_view text) {
  const off_t size = lseek(*descriptor_, 0, SEEK_END);
  if (write_all(*descriptor_, text) && fsync(*descriptor_) == 0) return;
  const std::string reason = last_error();
  std::ignore = ftruncate(*descriptor_, size);
  fail("cannot write {}: {}", path_.string(), reason);
}

}  // namespace pumice::os
