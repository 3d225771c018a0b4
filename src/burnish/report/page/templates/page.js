"use strict";

// A page is whole without this. It adds sorting, links that open what they point at, and news for a live page.

const sortings = new Map(); // by the id of a table: its column, and 1 or -1

function sort(table) {
  const [column, sign] = sortings.get(table.id);
  const value = (row) => Number(row.cells[column].dataset.value);
  const body = table.tBodies[0];
  body.append(...[...body.rows].sort((one, other) => sign * (value(one) - value(other))));
  for (const cell of table.tHead.rows[0].cells) {
    cell.ariaSort = cell.cellIndex !== column ? null : sign > 0 ? "ascending" : "descending";
  }
}

document.addEventListener("click", ({ target }) => {
  const heading = target.closest(".sortable thead th");
  if (heading) {
    const table = heading.closest("table");
    sortings.set(table.id, [heading.cellIndex, heading.ariaSort === "descending" ? 1 : -1]);
    sort(table);
  }
  const link = target.closest("a[href^='#part-']");
  if (link) document.getElementById(link.hash.slice(1)).open = true;
});

function unpack(details) {
  const packed = details.open && details.querySelector(":scope > noscript");
  if (packed) packed.outerHTML = packed.innerHTML;
}

document.addEventListener("toggle", ({ target }) => unpack(target), true);

// What the reader has opened, sorted and scrolled to stays as it is.
function show(html) {
  const page = new DOMParser().parseFromString(html, "text/html");
  const scrolled = [...document.querySelectorAll("details[open] > .tree")].map((box) => [box.parentNode.id, box.scrollTop]);
  for (const old of document.querySelectorAll("details[id]")) {
    page.getElementById(old.id)?.toggleAttribute("open", old.open);
  }
  document.title = page.title;
  for (const part of ["nav .links", "main"]) document.querySelector(part).replaceWith(page.querySelector(part));
  document.querySelectorAll("details").forEach(unpack);
  for (const table of document.querySelectorAll(".sortable")) if (sortings.has(table.id)) sort(table);
  for (const [id, top] of scrolled) document.getElementById(id)?.querySelector(".tree").scrollTo(0, top);
}

async function follow() {
  const connection = document.getElementById("connection");
  for (let version = ""; ; ) {
    await new Promise((resolve) => setTimeout(resolve, 1000));
    if (document.hidden) continue;
    try {
      const answer = await fetch("/", { cache: "no-store", headers: { "If-None-Match": version } });
      if (answer.status === 200) {
        show(await answer.text());
        version = answer.headers.get("ETag");
      }
      connection.textContent = "watching";
    } catch {
      connection.textContent = "disconnected";
    }
  }
}

if ("live" in document.body.dataset) follow();
