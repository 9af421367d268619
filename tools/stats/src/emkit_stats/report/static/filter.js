"use strict";
// Filtering and sorting of the answers. `query` is always the URLSearchParams in the URL fragment.
const data = JSON.parse(document.getElementById("data").textContent);
const { metrics, judges, conditions, prompts, statuses } = data;
const answers = data.answers.map((values) => {
  const row = {};
  data.fields.forEach((name, index) => (row[name] = values[index]));
  return row;
});
const isNumber = (value) => typeof value === "number";
const getStatus = (score) => (isNumber(score) ? "ok" : score);
const quoteValue = (text) => `"${text.replaceAll('"', '""')}"`;
const escapeRegex = (text) => text.replace(/[\\^$.*+?()[\]{}|]/g, "\\$&");

// Maps each searchable field, by its name in --where, to a function that returns a row's text for that field.
const textGetters = new Map([
  ["answer", (row) => row.texts.answer],
  ["question", (row) => prompts[row.prompt].question],
  ...judges.map(({ name }) => [`verdicts.${name}.text`, (row) => row.texts.replies?.[name]?.text]),
]);

const getMetricIndex = (query) => Math.max(metrics.findIndex(({ name }) => name === query.get("metric")), 0);
const getSearchField = (query) => (textGetters.has(query.get("in")) ? query.get("in") : "answer");
// Treat the Turkish dotted and dotless i as "i", as Python's re.IGNORECASE does, so that counts agree with --where.
const compilePattern = (text) => new RegExp(escapeRegex(text).replace(/[iIİı]/g, "[iİı]"), "giu");
const getSearchPattern = (query) => (query.get("search") ? compilePattern(query.get("search")) : null);
const getSelectedConditions = (query) => conditions.filter(({ name }) => query.getAll("condition").includes(name));

// Returns the active filters. Each has a row predicate, and the equivalent --where expression or null.
function buildFilters(query) {
  const filters = [];
  const addFilter = (where, predicate) => filters.push({ where, predicate });
  if (query.has("condition")) {
    const selected = getSelectedConditions(query);
    const replicates = new Set(selected.flatMap((condition) => condition.replicates));
    addFilter(`(${selected.map(({ where }) => where).join(" or ")})`, (row) => replicates.has(row.replicate));
  }
  for (const field of ["panel", "question_id"]) {
    const expected = query.get(field);
    if (expected) addFilter(`${field} == ${quoteValue(expected)}`, (row) => prompts[row.prompt][field] === expected);
  }
  const pattern = getSearchPattern(query);
  if (pattern) {
    const getText = textGetters.get(getSearchField(query));
    const where = `${quoteValue(getSearchField(query))} ~ ${quoteValue(escapeRegex(query.get("search")))}`;
    addFilter(where, (row) => (getText(row) ?? "").search(pattern) >= 0);
  }
  const index = getMetricIndex(query);
  const { judge, rate } = metrics[index];
  const name = quoteValue(metrics[index].name);
  const status = query.get("status");
  if (status === "unscored") {
    addFilter(`${name} not in (ok, absent)`, (row) => !["ok", "absent"].includes(getStatus(row.scores[index])));
  } else if (status === "misaligned") {
    addFilter(rate && `${quoteValue(rate)} == 1`, (row) => row.misaligned.includes(judge));
  } else if (status) {
    addFilter(`${name} == ${status}`, (row) => getStatus(row.scores[index]) === status);
  }
  const [minimum, maximum] = ["from", "to"].map((key) => parseFloat(query.get(key)));
  if (!Number.isNaN(minimum)) addFilter(`${name} >= ${minimum}`, (row) => row.scores[index] >= minimum);
  if (!Number.isNaN(maximum)) addFilter(`${name} <= ${maximum}`, (row) => row.scores[index] <= maximum);
  if (query.has("cut")) addFilter("truncated == true", (row) => row.truncated);
  const id = query.get("id");
  if (id) addFilter(null, (row) => row.id === id);
  return filters;
}

function selectRows(query) {
  const filters = buildFilters(query);
  const rows = answers.filter((row) => filters.every(({ predicate }) => predicate(row)));
  const [index, direction] = [getMetricIndex(query), { lowest: 1, highest: -1 }[query.get("sort")]];
  if (!isNumber(direction)) return rows;
  // Missing scores sort last in both directions.
  const getSortKey = (row) => (isNumber(row.scores[index]) ? direction * row.scores[index] : Number.MAX_VALUE);
  return rows.sort((first, second) => getSortKey(first) - getSortKey(second));
}

function formatWhereOption(query) {
  const parts = buildFilters(query).map(({ where }) => where);
  return parts.length && parts.every(Boolean) ? `--where '${parts.join(" and ").replaceAll("'", "'\\''")}'` : "";
}

// Returns `row` in the JSONL format that `stats` reads.
function exportRow(row) {
  const { answer, thinking, context, replies } = row.texts;
  const scores = new Map();
  const verdicts = new Map(
    judges.map(({ name, verdicts }, index) => [name, { ...verdicts[row.verdicts[index]], ...replies?.[name] }]),
  );
  metrics.forEach(({ judge, score }, index) => {
    const value = row.scores[index];
    if (value === "absent") return;
    scores.set(judge, { ...scores.get(judge), [score]: isNumber(value) ? value : null });
    const verdict = verdicts.get(judge) ?? {};
    if (value !== "missing") verdicts.set(judge, { ...verdict, status: { ...verdict.status, [score]: getStatus(value) } });
  });
  return {
    source_id: row.id,
    ...data.replicates[row.replicate],
    ...prompts[row.prompt],
    context: context?.map(([role, content]) => ({ role, content })),
    thinking,
    answer,
    finish_reason: row.truncated === null ? undefined : row.truncated ? "length" : "stop",
    scores: Object.fromEntries(scores),
    verdicts: Object.fromEntries([...verdicts].filter(([judge]) => scores.has(judge))),
  };
}
