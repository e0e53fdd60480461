-- math.random on the rand48 generator, so that a seed gives the numbers that it gives in Redis.
local errors, user_state = require("errors"), require("user_state")
local floor, current = math.floor, user_state.current

-- The 48-bit state is kept in halves, whose products a double holds exactly.
local HALF = 2 ^ 24
local MULTIPLIER_HIGH, MULTIPLIER_LOW, INCREMENT = 0x5DE, 0xECE66D, 0xB
local LARGEST = 2 ^ 31 - 1

local function next_fraction()
  local state = current.random
  local high, low = state.high, state.low
  local product = low * MULTIPLIER_LOW + INCREMENT
  high = (high * MULTIPLIER_LOW + low * MULTIPLIER_HIGH + floor(product / HALF)) % HALF
  low = product % HALF
  state.high, state.low = high, low
  return (high * 2 ^ 7 + floor(low / 2 ^ 17)) % LARGEST / LARGEST
end

local function seeded(state, seed)
  state.high, state.low = floor(seed / 2 ^ 8), seed % 2 ^ 8 * 2 ^ 16 + 0x330E
  return state
end

local function randomseed(seed)
  seed = errors.check_integer(seed, 1, "randomseed") % 2 ^ 32
  seeded(current.random, seed == seed and seed or 0)
end

local function random(...)
  local fraction, count = next_fraction(), select("#", ...)
  if count == 0 then return fraction end
  if count > 2 then errors.fail("wrong number of arguments") end
  local least = count == 2 and errors.check_integer((...), 1, "random") or 1
  local most = errors.check_integer(select(count, ...), count, "random")
  if least > most then errors.bad_argument(count, "random", "interval is empty") end
  return floor(fraction * (most - least + 1)) + least
end

user_state.define("random", function(seed) return seeded({}, seed) end)
return { random = random, randomseed = randomseed }
