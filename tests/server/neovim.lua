-- Does what a user does, and prints what Neovim then shows, as JSON.

local function await(what, get)
  local found
  assert(vim.wait(120000, function() found = get() return found end, 50), "no " .. what)
  return found
end

local function hover(line, word)
  vim.api.nvim_win_set_cursor(0, { line, vim.fn.getline(line):find(word, 1, true) - 1 })
  vim.lsp.buf.hover()
  local window = await("hover", function()
    local id = vim.b.lsp_floating_preview
    return id and vim.api.nvim_win_is_valid(id) and id
  end)
  local lines = vim.api.nvim_buf_get_lines(vim.api.nvim_win_get_buf(window), 0, -1, false)
  vim.api.nvim_win_close(window, true)
  return table.concat(lines, "\n")
end

local seen = {}
vim.cmd.edit("train.py")
local client = await("server", function() return vim.lsp.get_clients({ bufnr = 0 })[1] end)
seen.encoding = client.offset_encoding
seen.function_hover = hover(3, "distance")

assert(vim.system({ "jaxscope", "run", "train.py" }):wait().code == 0)
local found = await("diagnostic", function() return vim.diagnostic.get(0)[1] end)
local text = vim.api.nvim_buf_get_text(0, found.lnum, found.col, found.end_lnum, found.end_col, {})
seen.diagnostic = { code = found.code, message = found.message, text = text[1] }
seen.finding_hover = hover(found.lnum + 1, "sqrt")

seen.hinted = await("hints", function()
  local drawn = {}
  for _, item in ipairs(vim.lsp.inlay_hint.get({ bufnr = 0 })) do
    local at = item.inlay_hint.position
    drawn[vim.fn.getline(at.line + 1):sub(1, at.character)] = item.inlay_hint.label
  end
  return vim.iter(vim.tbl_values(drawn)):any(function(label) return label:find("∇") end) and drawn
end)

vim.lsp.buf.code_action({ apply = true, filter = function(action) return action.isPreferred end })
seen.fixed = await("fix", function() return vim.bo.modified and vim.fn.getline(found.lnum + 1) end)

client:stop()
await("exit", function() return #vim.lsp.get_clients() == 0 end)
io.stdout:write(vim.json.encode(seen))
