#pragma once

namespace pumice::cli {

/// How this program was built.
struct Build {
  const char* commit;  // with "-dirty" if files had changed, or "unknown"
  const char* type;
  const char* compiler;
  bool lto;
};

extern const Build kBuild;

}  // namespace pumice::cli
