-- Loads the sandbox's own modules and returns the functions that Python calls.
local sources, host = ...

-- The sandbox's modules use the real globals, and scripts get a separate table. In case a script
-- ever reaches the real ones, remove everything that leads to a file or to Python.
local modules = {
  host = host,
  bit = bit,
  buffer = require("string.buffer"),
  new_table = require("table.new"),
  debug = {
    getinfo = debug.getinfo,
    sethook = debug.sethook,
    getmetatable = debug.getmetatable,
    setmetatable = debug.setmetatable,
  },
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
