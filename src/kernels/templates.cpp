// The list of templates.
#include <ranges>

#include "kernels/template.h"

namespace pumice {
namespace templates {

const Template& rows_template();
const Template& matmul_template();
const Template& matrix_vector_template();
const Template& attention_template();
const Template& scan_template();
const Template& merge_template();
const Template& sort_template();
const Template& radix_template();
const Template& search_template();
const Template& recurrence_template();
const Template& linalg_template();
const Template& suppress_template();
const Template& regions_template();

// Where several accept a group, the last wins.
constexpr std::array kAll{rows_template,       matmul_template, matrix_vector_template,
                          attention_template,  scan_template,   merge_template,
                          sort_template,       radix_template,  search_template,
                          recurrence_template, linalg_template, suppress_template,
                          regions_template};

}  // namespace templates

std::vector<TemplateChoice> choose_templates(const Graph& graph, const Group& group) {
  std::vector<TemplateChoice> choices;
  Expr untaken = 1;
  for (const auto get : std::views::reverse(templates::kAll)) {
    const Expr condition = untaken * get().accepts(graph, group);
    if (condition == 0) continue;
    choices.insert(choices.begin(), {&get(), condition});
    untaken = untaken - condition;
  }
  if (untaken != 0) fail("internal error: no template runs node {} at all sizes", group.root);
  return choices;
}

const Template& general_template(const Graph& graph, const Group& group) {
  for (const auto get : templates::kAll) {
    if (get().accepts(graph, group) == 1) return get();
  }
  fail("internal error: no template runs node {} at all sizes", group.root);
}

}  // namespace pumice
