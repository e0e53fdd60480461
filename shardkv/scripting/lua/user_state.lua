-- The state that outlives a script and that a script can change: cjson's settings and the random
-- generator. Users who are confined to some dbs have a copy for each set of dbs, so that they
-- cannot change what others' scripts do. All other users share one, as in Redis.
local makers, copies = {}, {}
-- Each part of the running script's copy, by name.
local current = {}
local user_state = { current = current }

-- Declares a part. `make(seed)` returns its first value.
function user_state.define(name, make)
  makers[name] = make
end

-- Makes the copy of that name current. If the hook interrupts this, it can be called again.
function user_state.switch(owner, seed)
  local copy = copies[owner] or {}
  copies[owner] = copy
  for name, make in pairs(makers) do
    copy[name] = copy[name] or make(seed)
    current[name] = copy[name]
  end
end

return user_state
