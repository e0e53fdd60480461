-- Read-only tables. A view is an empty table whose metatable reads from hidden contents. pairs,
-- rawget and the like would bypass the metatable, so scripts get the versions below.
local errors, real_metatable = require("errors"), require("debug").getmetatable
local next, pairs, rawget, rawset, insert = next, pairs, rawget, rawset, table.insert
local setmetatable = setmetatable

local readonly = {}
local contents_of = setmetatable({}, { __mode = "k" })

local function refuse_write()
  errors.fail("Attempt to modify a readonly table")
end

local function view_of(contents, shown_metatable)
  local view = setmetatable({}, {
    __index = contents,
    __newindex = refuse_write,
    __metatable = shown_metatable,
  })
  contents_of[view] = contents
  return view
end

local NO_METATABLE = false

function readonly.view(contents)
  return view_of(contents, NO_METATABLE)
end

local STRICT = {
  __index = function(_, name)
    name = errors.as_string(name) or type(name)
    errors.fail("Script attempted to access nonexistent global variable '" .. name .. "'")
  end,
}

-- A view in which reading a missing name is an error too. The names in `unlisted` can be read, but
-- pairs and rawget do not show them.
function readonly.strict_view(contents, unlisted)
  setmetatable(contents, unlisted and { __index = setmetatable(unlisted, STRICT) } or STRICT)
  return view_of(contents, readonly.view({ __index = readonly.view({}) }))
end

-- Makes `view` show what `other` shows.
function readonly.redirect(view, other)
  contents_of[view] = contents_of[other]
  real_metatable(view).__index = contents_of[other]
end

function readonly.pairs(subject)
  local contents = contents_of[subject]
  if contents then return readonly.next, subject, nil end
  return pairs(subject)
end

function readonly.next(subject, key)
  return next(contents_of[subject] or subject, key)
end

function readonly.rawget(subject, key)
  return rawget(contents_of[subject] or subject, key)
end

function readonly.rawset(subject, ...)
  if contents_of[subject] then refuse_write() end
  return rawset(subject, ...)
end

function readonly.insert(subject, ...)
  if contents_of[subject] then refuse_write() end
  return insert(subject, ...)
end

function readonly.setmetatable(subject, ...)
  if contents_of[subject] then refuse_write() end
  return setmetatable(subject, ...)
end

return readonly
