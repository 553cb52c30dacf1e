"""The report's style sheet. The two line colours stay apart under the common kinds of colour blindness."""

STYLE = """
:root {
  color-scheme: light dark;
  --page: #f5f6f8; --card: #fff; --text: #1b2130; --soft: #5c6577; --rule: #e2e5eb;
  --first: #2563d9; --second: #d06a0c;
}
@media (prefers-color-scheme: dark) {
  :root {
    --page: #11141a; --card: #1a1e27; --text: #e6e9ef; --soft: #9aa3b5; --rule: #2c3240;
    --first: #6ea4ff; --second: #f2a65a;
  }
}
* { box-sizing: border-box; }
body {
  margin: 0 auto; padding: 32px 20px 48px; max-width: 1080px;
  background: var(--page); color: var(--text); font: 15px/1.45 system-ui, sans-serif;
}
h1 { margin: 0; font-size: 26px; }
h2 { margin: 0 0 6px; font-size: 16px; overflow-wrap: anywhere; }
p { margin: 2px 0 0; color: var(--soft); font-size: 13px; }
header p { font-size: 15px; }
section { padding: 16px 18px; background: var(--card); border: 1px solid var(--rule); border-radius: 10px; }
main { display: grid; gap: 14px; grid-template-columns: minmax(0, 1fr); margin-top: 20px; }
.cards { display: grid; gap: 14px; grid-template-columns: repeat(auto-fit, minmax(165px, 1fr)); }
.cards h2 { margin: 0; color: var(--soft); font-size: 13px; }
.cards b { font-size: 28px; font-weight: 600; }
.charts { display: grid; gap: 14px; grid-template-columns: repeat(auto-fit, minmax(min(380px, 100%), 1fr)); }
.first { --line: var(--first); }
.second { --line: var(--second); }
.guide { --line: var(--soft); }
.kept { --line: var(--text); }
.kept polyline { stroke-width: 1; stroke-dasharray: 2 3; }
.label { margin: 14px 0 0; font-size: 20px; }
.bars td:first-child { width: 25%; overflow-wrap: anywhere; }
.bars td:last-child { width: 65%; vertical-align: middle; }
.bars span { display: block; height: 10px; border-radius: 3px; background: var(--first); }
.legend { margin-bottom: 6px; color: var(--soft); font-size: 13px; }
.legend span { margin-right: 16px; }
.legend span::before {
  content: ""; display: inline-block; width: 16px; margin: 0 6px 3px 0; border-top: 3px solid var(--line);
}
.legend .guide::before, .legend .kept::before { border-top: 2px dashed var(--line); }
svg { display: block; width: 100%; }
text { fill: var(--soft); font-size: 11px; text-anchor: middle; }
text.end { text-anchor: end; }
.grid { stroke: var(--rule); }
polyline { fill: none; stroke: var(--line); stroke-width: 2; stroke-linejoin: round; }
.guide polyline { stroke-width: 1; stroke-dasharray: 5 4; }
circle { fill: var(--line); }
.scroll { overflow-x: auto; }
table { width: 100%; border-collapse: collapse; font-size: 14px; }
th, td { padding: 6px 20px 6px 0; text-align: left; vertical-align: top; }
th { color: var(--soft); font-size: 13px; font-weight: 600; white-space: nowrap; }
td { border-top: 1px solid var(--rule); }
.number { text-align: right; white-space: nowrap; font-variant-numeric: tabular-nums; }
dl { margin: 0; columns: 380px; column-gap: 32px; font-size: 14px; }
dl div { display: flex; gap: 16px; padding: 5px 0; border-top: 1px solid var(--rule); break-inside: avoid; }
dt, dd { flex: 1; margin: 0; overflow-wrap: anywhere; }
dt { color: var(--soft); }
"""
