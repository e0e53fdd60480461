-- The `redis` table.
local errors, host, watchdog = require("errors"), require("host"), require("watchdog")
local select, type, gcinfo = select, type, gcinfo
local yield, running, isyieldable = coroutine.yield, coroutine.running, coroutine.isyieldable
local refuse, is_main, read = errors.refuse, watchdog.is_main, require("tables").read
local OK, STATUS, ERROR = host.outcomes.OK, host.outcomes.STATUS, host.outcomes.ERROR
local SERIALIZED, WITH_HOLES = host.outcomes.SERIALIZED, host.outcomes.WITH_HOLES
local COMMAND, MOST_AT_ONCE = host.results.COMMAND, host.MOST_AT_ONCE
local LIMIT_IN_KB = host.MEMORY_LIMIT / 1024

local function error_table(message)
  local code, text = message:match("^([^ ]*) (.*)")
  if not code then code, text = "ERR", message end
  local first = text:find("[^\r\n]")
  return { err = code .. " " .. (first and text:match(".*[^\r\n]", first) or "") }
end

-- The error table for an outcome that a script may handle; the others are raised.
local function failure(value, outcome)
  if outcome == ERROR then return { err = value, ignore_error_stats_update = true } end
  if outcome == host.outcomes.BAD_WORDS then return { err = value } end
  watchdog.abort(value, outcome)
end

-- What a script gets for Python's answer to a command.
local function reply(raises, value, outcome)
  if not outcome then return value end
  if outcome == SERIALIZED or outcome == WITH_HOLES then return read(value, outcome) end
  if outcome == OK then return { ok = "OK" } end
  if outcome == STATUS then return { ok = value } end
  if raises then error(failure(value, outcome)) end
  return failure(value, outcome)
end

-- Makes redis.call or redis.pcall, which yield the command to Python. They call Python instead, which
-- then reads the arguments from a table one by one:
-- - in a script's own coroutine, or under a C function such as table.sort, where no yield gets out;
-- - if Python's copies of the arguments could exceed the memory limit, as they can when all are one
--   Lua string. No string is larger than the whole Lua state, which gives a cheap bound;
-- - if there are no arguments, since Python would take a lone COMMAND for the script's result.
local function caller(raises)
  return function(...)
    local count = select("#", ...)
    if is_main[running()] and isyieldable()
      and count > 0 and count <= MOST_AT_ONCE and count * gcinfo() <= LIMIT_IN_KB then
      return reply(raises, yield(COMMAND, ...))
    end
    return reply(raises, host.call_listed({ ... }, count))
  end
end

-- The members that a library's top level may use too.
local always = {
  LOG_DEBUG = 0, LOG_VERBOSE = 1, LOG_NOTICE = 2, LOG_WARNING = 3,
  REDIS_VERSION = "7.4.0", REDIS_VERSION_NUM = 0x070400,
}

function always.log(...)
  local count, arguments = select("#", ...), { ... }
  if count < 2 then refuse("redis.log() requires two arguments or more.") end
  local level = tonumber(arguments[1]) or refuse("First argument must be a number (log level).")
  level = math.modf(level)
  if not (level >= always.LOG_DEBUG and level <= always.LOG_WARNING) then
    refuse("Invalid log level.")
  end
  local parts = {}
  for index = 2, count do parts[#parts + 1] = errors.as_string(arguments[index]) end
  host.log(level, table.concat(parts, " "))
end

local redis = {
  call = caller(true), pcall = caller(false),
  REPL_NONE = 0, REPL_AOF = 1, REPL_SLAVE = 2, REPL_REPLICA = 2, REPL_ALL = 3,
}
for name, member in pairs(always) do redis[name] = member end

function redis.acl_check_cmd(...)
  local permitted, outcome = host.permits_listed({ ... }, select("#", ...))
  if outcome then error(failure(permitted, outcome)) end
  if permitted == nil then refuse("Invalid command passed to redis.acl_check_cmd()") end
  return permitted
end

function redis.sha1hex(...)
  if select("#", ...) ~= 1 then refuse("wrong number of arguments") end
  return host.sha1hex(errors.as_string((...)) or "")
end

local function reply_maker(make)
  return function(...)
    if select("#", ...) ~= 1 or type((...)) ~= "string" then
      return { err = "ERR wrong number or type of arguments" }
    end
    return make(...)
  end
end

redis.status_reply = reply_maker(function(text) return { ok = text } end)
redis.error_reply = reply_maker(function(text) return error_table(text:match("^%-?(.*)")) end)

local function only_number(name, ...)
  if select("#", ...) ~= 1 then refuse("redis." .. name .. "() requires one argument.") end
  return (math.modf(tonumber((...)) or 0))
end

function redis.setresp(...)
  local version = only_number("setresp", ...)
  if version ~= 2 and version ~= 3 then refuse("RESP version must be 2 or 3.") end
  host.set_protocol(version)
end

-- This has no effect. Every write is logged, since a later command might not replay without it.
function redis.set_repl(...)
  local targets = only_number("set_repl", ...)
  if not (targets >= redis.REPL_NONE and targets <= redis.REPL_ALL) then
    refuse("Invalid replication flags. Use REPL_AOF, REPL_REPLICA, REPL_ALL or REPL_NONE.")
  end
end

if not host.for_functions then
  function redis.replicate_commands() return true end
  -- Outside a debugging session these two do nothing in Redis either.
  function redis.breakpoint() return false end
  function redis.debug() end
end

return { running = redis, loading = always }
