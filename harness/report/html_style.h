// The style sheet of the HTML report.
#pragma once

namespace attncheck {

inline constexpr const char* kHtmlStyle = R"(
:root { color-scheme: light dark; --paper: #fff; --panel: #f4f5f7; --line: #d9dce1; --ink: #1b1f24; --faint: #59626e;
  --good: #176b3a; --bad: #b3261e; --warn: #8a5a00; --bar: #3d6fb4;
  --h0: #dde5ee; --h1: #aebfd4; --h2: #f7cf66; --h3: #f0903c; --h4: #d13c24; --h5: #6d1250; }
@media (prefers-color-scheme: dark) { :root { --paper: #14171b; --panel: #1e2329; --line: #363d46; --ink: #e6e9ed;
  --faint: #9ca6b2; --good: #62c98a; --bad: #ff8a80; --warn: #e6b450; --bar: #78a6e8;
  --h0: #2b3542; --h1: #495d77; --h2: #a98528; --h3: #e07b2a; --h4: #f8553c; --h5: #f7b4e4; } }
* { box-sizing: border-box; }
body { max-width: 68rem; margin: 0 auto; padding: 1rem; background: var(--paper); color: var(--ink);
  font: 15px/1.45 system-ui, sans-serif; overflow-wrap: anywhere; }
h1 { font-size: 1.45rem; margin: .3rem 0; }
h2 { font-size: 1.1rem; margin: 1.6rem 0 .4rem; }
h3 { font-size: 1rem; margin: 0 0 .5rem; }
p { margin: .3rem 0; }
a { color: inherit; }
small, dt, figcaption, .faint { color: var(--faint); font-weight: normal; }
small, figcaption { font-size: .82rem; }
code { font: .86rem ui-monospace, monospace; user-select: all; }
.good { color: var(--good); } .bad { color: var(--bad); } .warn { color: var(--warn); }
.scroll { overflow-x: auto; }
table { border-collapse: collapse; width: 100%; font-variant-numeric: tabular-nums; }
th, td { padding: .3rem .7rem; border-bottom: 1px solid var(--line); text-align: left; }
tbody th { font-weight: 500; white-space: nowrap; width: 1%; padding-left: 0; }
tbody td, thead th { border-left: 1px solid var(--line); }
td { overflow-wrap: normal; }
.cell { display: flex; flex-wrap: wrap; align-items: center; gap: 0 .8rem; }
.cell > :first-child { flex: 1 1 5.5em; max-width: 14em; }
.shares { width: 8.4rem; white-space: nowrap; }
.shares svg { width: 80px; height: 20px; margin-right: .4rem; vertical-align: bottom; fill: var(--bar);
  border: solid var(--faint); border-width: 0 1px 1px 0; }
summary { cursor: pointer; padding: .25rem 0; }
.features { display: flex; flex-wrap: wrap; gap: .3rem; margin: .2rem 0 .7rem; padding: 0; list-style: none; font-size: .85rem; }
.features li { padding: 0 .45rem; border: 1px solid var(--line); border-radius: 4px; background: var(--panel); }
.features .warn { border: 1px dashed; background: none; }
article { margin: .7rem 0; padding: .8rem; border-left: 3px solid var(--bad); background: var(--panel); }
article.known { border-color: var(--warn); }
.parts { display: flex; flex-wrap: wrap; gap: .8rem 1.5rem; }
dl { flex: 3 1 24rem; display: grid; grid-template-columns: auto 1fr; gap: .2rem .8rem; align-content: start; margin: 0; }
dt { white-space: nowrap; } dd { margin: 0; }
dd.likely { font-weight: 600; }
figure { flex: 2 1 17rem; margin: 0; }
.map { display: grid; grid-template-columns: auto 1fr; gap: 0 .4rem; }
.map svg { width: 100%; shape-rendering: crispEdges; }
.axis { display: flex; justify-content: space-between; white-space: nowrap; }
.axis.down { flex-direction: column; text-align: right; }
.key { white-space: nowrap; margin-right: .5rem; }
.key i { display: inline-block; width: .75em; height: .75em; margin-right: .2em; }
.h0 { fill: var(--h0); background: var(--h0); } .h1 { fill: var(--h1); background: var(--h1); }
.h2 { fill: var(--h2); background: var(--h2); } .h3 { fill: var(--h3); background: var(--h3); }
.h4 { fill: var(--h4); background: var(--h4); } .h5 { fill: var(--h5); background: var(--h5); }
@media (max-width: 40rem) { table { font-size: .82rem; } .shares { width: auto; white-space: normal; }
  .shares svg { display: block; width: 64px; } th, td, tbody th { padding: .3rem; } }
)";

}  // namespace attncheck
