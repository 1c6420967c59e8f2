#include "reports/fields.h"

namespace pumice::reports {

std::string_view take_name(std::string_view& names) {
  names.remove_prefix(names.find_first_not_of(", "));
  const std::string_view name = names.substr(0, names.find_first_of(", "));
  names.remove_prefix(name.size());
  return name;
}

}  // namespace pumice::reports
