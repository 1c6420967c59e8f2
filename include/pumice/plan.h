#pragma once

#include <filesystem>
#include <string>

#include "pumice/export.h"
#include "pumice/options.h"

namespace pumice {

/// Where each op of a model runs, and why.
class PUMICE_API Plan {
 public:
  /// From the text that `json` gives.
  explicit Plan(std::string json) : json_(std::move(json)) {}

  /// The whole plan. docs/json.md has its schema.
  const std::string& json() const { return json_; }
  /// A summary, which can go on to what is off the GPU and to every op.
  std::string text(bool show_fallbacks = false, bool show_ops = false) const;
  /// One self-contained page.
  std::string html() const;

 private:
  std::string json_;
};

/// Plans a model without loading it, even one that cannot run. With a target, it needs no GPU.
PUMICE_API Plan plan(const std::filesystem::path& path, const Options& options = {});

}  // namespace pumice
