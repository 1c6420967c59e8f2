#include "base/os/windows/access.h"

#include <sddl.h>

#include "base/fail.h"

namespace pumice::os {
namespace {

// By name, since the owner of what an elevated process makes is the group of administrators.
std::wstring own_user() {
  HANDLE opened = nullptr;
  OpenProcessToken(GetCurrentProcess(), TOKEN_QUERY, &opened);
  const Descriptor token = owning(opened);
  struct {
    TOKEN_USER token;
    char room[SECURITY_MAX_SID_SIZE];
  } user = {};
  DWORD size = 0;
  wchar_t* text = nullptr;
  if (!token || !GetTokenInformation(handle_of(token), TokenUser, &user, sizeof(user), &size) ||
      !ConvertSidToStringSidW(user.token.User.Sid, &text)) {
    fail("cannot learn who the user is: {}", last_error());
  }
  const std::wstring name = text;
  LocalFree(text);
  return name;
}

}  // namespace

Access Access::user_only() {
  // Nothing is inherited (P), and files and folders within (OICI) allow the two all (FA).
  const std::wstring rules = L"D:P(A;OICI;FA;;;SY)(A;OICI;FA;;;" + own_user() + L")";
  PSECURITY_DESCRIPTOR made = nullptr;
  ULONG size = 0;
  if (!ConvertStringSecurityDescriptorToSecurityDescriptorW(rules.c_str(), SDDL_REVISION_1, &made,
                                                            &size)) {
    fail("cannot make a file private: {}", last_error());
  }
  Access access;
  access.descriptor_.assign(static_cast<char*>(made), static_cast<char*>(made) + size);
  LocalFree(made);
  return access;
}

Access Access::like(const std::filesystem::path& old) {
  Access access;
  std::vector<char>& bytes = access.descriptor_;
  DWORD size = 0;
  GetFileSecurityW(old.c_str(), DACL_SECURITY_INFORMATION, nullptr, 0, &size);
  bytes.resize(size);
  if (!GetFileSecurityW(old.c_str(), DACL_SECURITY_INFORMATION, bytes.data(), size, &size))
    bytes.clear();
  return access;
}

SECURITY_ATTRIBUTES* Access::attributes() {
  attributes_ = {sizeof(attributes_), descriptor_.empty() ? nullptr : descriptor_.data(), FALSE};
  return &attributes_;
}

}  // namespace pumice::os
