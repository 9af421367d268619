// Event handlers. The page's state is stored in the URL fragment as #SECTION?QUERY, which the form controls update.
const form = getElement("filters");
const addOption = (selectName, label, value = label) => form.elements.namedItem(selectName).add(new Option(label, value));
const getQuery = () => new URLSearchParams(location.hash.split("?").slice(1).join("?"));
const getSection = (fragment) => fragment.slice(1).split("?")[0];
const formatFragment = (section, query) => `#${section}${query.size ? "?" : ""}${query}`;
const scrollToSection = () => getElement(getSection(location.hash))?.scrollIntoView();
let activeTextInput = null;

function populateMenus() {
  const indexPrompts = (field) => new Map(prompts.filter((prompt) => prompt[field]).map((prompt) => [prompt[field], prompt]));
  for (const panel of indexPrompts("panel").keys()) addOption("panel", panel);
  for (const [id, { question = "" }] of indexPrompts("question_id")) addOption("question_id", `${id}: ${question.slice(0, 60)}`, id);
  for (const { name } of judges) addOption("in", `${name}'s replies`, `verdicts.${name}.text`);
  for (const { name } of metrics) addOption("metric", name);
  const usedStatuses = new Set(answers.flatMap((row) => row.scores.filter((score) => !isNumber(score))));
  for (const status of statuses) if (usedStatuses.has(status)) addOption("status", status);
  for (const { name, isSeed } of conditions) {
    const checkbox = Object.assign(document.createElement("input"), { type: "checkbox", name: "condition", value: name });
    if (!isSeed) getElement("conditions").append(createElement("div", ""));
    getElement("conditions").lastChild.append(createElement("label", isSeed ? "seed" : "", checkbox, name));
  }
}

function setControls(query) {
  for (const control of form.querySelectorAll("[name]")) {
    if (control.type === "checkbox") {
      control.checked = query.getAll(control.name).includes(control.value);
    } else if (control !== activeTextInput) {
      control.value = query.get(control.name) ?? control.options?.[0].value ?? "";
    }
  }
  getElement("selected-conditions").textContent = query.getAll("condition").join(", ") || "all";
}

function renderPage() {
  const query = getQuery();
  const rows = selectRows(query);
  const groups = groupByCondition(query, rows);
  setControls(query);
  renderCounts(query, groups);
  renderAnswers(query, rows, groups);
  getElement("where").textContent = formatWhereOption(query);
  getElement("where").parentNode.hidden = !getElement("where").textContent;
  for (const link of document.querySelectorAll("nav a")) link.hash = formatFragment(getSection(link.hash), query);
}

function applyQuery(query, textInput = null) {
  // Consecutive keystrokes in one input replace the history entry, so that Back undoes them all at once.
  const method = textInput && textInput === activeTextInput ? "replaceState" : "pushState";
  history[method](null, "", formatFragment("answers", query));
  activeTextInput = textInput;
  renderPage();
}

function handleHashChange() {
  activeTextInput = null;
  renderPage();
  scrollToSection();
}

function downloadRows() {
  const lines = selectRows(getQuery()).map((row) => `${JSON.stringify(exportRow(row))}\n`);
  const href = URL.createObjectURL(new Blob(lines, { type: "application/jsonl" }));
  Object.assign(document.createElement("a"), { href, download: "answers.jsonl" }).click();
}

populateMenus();
form.addEventListener("input", ({ target }) => {
  const isSet = ([name, value]) => value && (name !== "in" || value !== "answer");
  const textInput = ["search", "number"].includes(target.type) ? target : null;
  applyQuery(new URLSearchParams([...new FormData(form)].filter(isSet)), textInput);
});
form.addEventListener("submit", (event) => event.preventDefault());
for (const button of document.querySelectorAll(".pager button")) {
  button.addEventListener("click", () => {
    const query = getQuery();
    query.set("page", button.value);
    applyQuery(query);
    document.querySelector(".pager").scrollIntoView();
  });
}
getElement("clear").addEventListener("click", () => applyQuery(new URLSearchParams()));
getElement("save").addEventListener("click", downloadRows);
addEventListener("hashchange", handleHashChange);
handleHashChange();
// Scroll again after the figures have loaded, because they shift the sections below them.
addEventListener("load", scrollToSection);
