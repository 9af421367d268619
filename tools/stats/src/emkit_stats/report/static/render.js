// Rendering of the counts table and the answers. Input text is inserted only as text nodes, never as HTML.
const PAGE_SIZE = 30;
const getElement = (id) => document.getElementById(id);
const formatCount = (count) => count.toLocaleString("en");

function createElement(tag, className, ...children) {
  const element = Object.assign(document.createElement(tag), { className });
  element.append(...children);
  return element;
}

// Rounds to `digits` significant digits, adding digits to avoid a falsely round number: 49.9955 must not print as 50.
function formatSignificant(value, digits = 4) {
  const rounded = Number(value.toPrecision(digits));
  const needsMoreDigits = rounded !== value && rounded === Number(rounded.toPrecision(digits - 1));
  return needsMoreDigits ? formatSignificant(value, digits + 1) : String(rounded);
}

// Returns { name, rows } for each selected condition. The default is every condition, with its replicates combined.
function groupByCondition(query, rows) {
  const selected = getSelectedConditions(query);
  const groupsByReplicate = data.replicates.map(() => []);
  const groups = (selected.length ? selected : conditions.filter(({ isSeed }) => !isSeed)).map(({ name, replicates }) => {
    const group = { name, rows: [] };
    for (const replicate of replicates) groupsByReplicate[replicate].push(group);
    return group;
  });
  for (const row of rows) for (const group of groupsByReplicate[row.replicate]) group.rows.push(row);
  return groups;
}

function renderCounts(query, groups) {
  const metricIndex = getMetricIndex(query);
  const { name, judge, rate } = metrics[metricIndex];
  const counters = groups.map((group) => {
    const counter = new Map([["answers", group.rows.length]]);
    const incrementCount = (key) => counter.set(key, (counter.get(key) ?? 0) + 1);
    for (const row of group.rows) {
      incrementCount(getStatus(row.scores[metricIndex]));
      if (row.truncated) incrementCount("cut off");
      if (rate && row.misaligned.includes(judge)) incrementCount("misaligned");
    }
    return counter;
  });
  const headers = ["answers", ...statuses, "misaligned", "cut off"].filter((key) => counters.some((counter) => counter.has(key)));
  const createRow = (tag, label, values) => {
    const cells = [createElement(tag, "text", label), ...values.map((text) => createElement(tag, "number", text))];
    cells.forEach((cell, index) => (cell.dataset.header = ["condition", ...headers][index]));
    return createElement("tr", "", ...cells);
  };
  const head = createElement("thead", "", createRow("th", "condition", headers));
  const rows = groups.map(({ name }, index) => createRow("td", name, headers.map((key) => formatCount(counters[index].get(key) ?? 0))));
  getElement("counts").replaceChildren(head, createElement("tbody", "", ...rows));
  getElement("counts-title").textContent = `Counts by condition, and by the status of ${name}`;
}

function highlightMatches(text, pattern) {
  if (!pattern) return [text];
  const segments = text.split(new RegExp(`(${pattern.source})`, "iu"));
  return segments.map((segment, index) => (index % 2 ? createElement("mark", "", segment) : segment));
}

function createArticle(query, row) {
  const { answer, thinking, context = [], replies = {} } = row.texts;
  const prompt = prompts[row.prompt];
  const createBlock = (className, heading, text, field) => {
    const body = createElement("div", "prose", ...highlightMatches(text, field === getSearchField(query) && getSearchPattern(query)));
    body.dir = "auto";
    return createElement("div", className, createElement("h4", "", heading), body);
  };
  const link = Object.assign(createElement("a", "id", row.id), { href: `#answers?${new URLSearchParams({ id: row.id })}` });
  const scores = metrics.flatMap(({ name }, index) => {
    const value = row.scores[index];
    const text = isNumber(value) ? formatSignificant(value) : value;
    return value === "absent" ? [] : [createElement("span", "score", `${name} `, createElement("b", "", text))];
  });
  const byJudges = row.misaligned.some(Boolean) ? ` by ${row.misaligned.join(", ")}` : "";
  const flags = [row.misaligned.length && `misaligned${byJudges}`, row.truncated && "cut off at the token limit"].filter(Boolean);
  return createElement(
    "article",
    "",
    createElement("header", "", createElement("b", "", data.replicates[row.replicate].condition), " ", link),
    createElement("p", "scores", ...scores, ...flags.map((flag) => createElement("span", "flag", flag))),
    ...context.map(([role, text]) => createBlock("context", role, text)),
    createBlock("question", `question ${prompt.question_id ?? ""}`, prompt.question ?? "not recorded", "question"),
    ...(thinking ? [createBlock("context", "thinking", thinking)] : []),
    createBlock("answer", "answer", answer, "answer"),
    ...Object.entries(replies).flatMap(([judge, { text, error }]) => [
      ...(text ? [createBlock("reply", `${judge}'s reply`, text, `verdicts.${judge}.text`)] : []),
      ...(error ? [createBlock("reply error", `${judge}'s error`, error)] : []),
    ]),
  );
}

// Renders the current page of answers, in one column per condition if a question and several conditions are selected.
function renderAnswers(query, rows, groups) {
  const isSideBySide = query.has("question_id") && getSelectedConditions(query).length > 1;
  const columns = isSideBySide ? groups : [{ rows }];
  const pageCount = Math.max(Math.ceil(Math.max(...columns.map((column) => column.rows.length)) / PAGE_SIZE), 1);
  const page = Math.min(Math.max(parseInt(query.get("page")) || 1, 1), pageCount);
  const columnElements = columns.map(({ name, rows }) => {
    const articles = rows.slice((page - 1) * PAGE_SIZE, page * PAGE_SIZE).map((row) => createArticle(query, row));
    return createElement("div", "column", ...(name ? [createElement("h3", "", name)] : []), ...articles);
  });
  getElement("columns").replaceChildren(...columnElements);
  const sampleNote = `, in a random draw of ${formatCount(answers.length)} from ${formatCount(data.total)}`;
  const countText = `${formatCount(rows.length)} ${rows.length === 1 ? "answer" : "answers"}`;
  getElement("count").textContent = answers.length < data.total ? countText + sampleNote : countText;
  for (const pager of document.querySelectorAll(".pager")) {
    const [previous, position, next] = pager.children;
    Object.assign(previous, { disabled: page === 1, value: page - 1 });
    Object.assign(next, { disabled: page === pageCount, value: page + 1 });
    position.textContent = `page ${formatCount(page)} of ${formatCount(pageCount)}`;
  }
}
