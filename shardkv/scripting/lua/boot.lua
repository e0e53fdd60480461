-- Loads the sandbox's own modules and returns the functions that Python calls.
local sources, host = ...

-- Our modules share the real globals. Scripts get another table, but should one ever
-- reach these, nothing here leads to a file or to Python.
local modules = {
  host = host,
  bit = bit,
  buffer = require("string.buffer"),
  new_table = require("table.new"),
  debug = { getinfo = debug.getinfo, sethook = debug.sethook, getmetatable = debug.getmetatable },
}
os = { clock = os.clock }
io, debug, package, python, jit, module, dofile, loadfile, load, print = nil

function require(name)
  if modules[name] == nil then
    modules[name] = assert(loadstring(sources[name], "=shardkv"))()
  end
  return modules[name]
end

local runner = require("runner")
sources = nil
collectgarbage()
return runner
