-- JSON to Lua values, with cjson's leniencies and its error messages.
local errors = require("errors")
local byte, char, find, match, sub, floor, tonumber =
  string.byte, string.char, string.find, string.match, string.sub, math.floor, tonumber

local QUOTE, COMMA, COLON, OPEN_ARRAY, CLOSE_ARRAY, OPEN_OBJECT, CLOSE_OBJECT, SPACE =
  byte('",:[]{} ', 1, -1)
local UNESCAPED = {
  ['"'] = '"', ["\\"] = "\\", ["/"] = "/", b = "\b", f = "\f", n = "\n", r = "\r", t = "\t",
}
local PUNCTUATION = {
  [COMMA] = "T_COMMA", [COLON] = "T_COLON", [0] = "T_END",
  [OPEN_ARRAY] = "T_ARR_BEGIN", [CLOSE_ARRAY] = "T_ARR_END",
  [OPEN_OBJECT] = "T_OBJ_BEGIN", [CLOSE_OBJECT] = "T_OBJ_END",
}
local WORDS = { [byte("t")] = "true", [byte("f")] = "false", [byte("n")] = "null" }
local TOKEN_NAMES = {
  string = "T_STRING", number = "T_NUMBER", boolean = "T_BOOLEAN", userdata = "T_NULL",
}

-- The next byte that is not white space (0 at the end), and its position.
local function peek(text, position)
  local code = byte(text, position) or 0
  if code > SPACE then return code, position end
  position = match(text, "^[ \t\r\n]*()", position)
  return byte(text, position) or 0, position
end

local function utf8(point)
  if point < 0x80 then return char(point) end
  local tail, lead_limit = "", 0x40
  repeat
    tail, point, lead_limit = char(0x80 + point % 64) .. tail, floor(point / 64), lead_limit / 2
  until point < lead_limit
  return char(256 - 2 * lead_limit + point) .. tail
end

local function code_unit(text, position)
  local digits = match(text, "^\\u(%x%x%x%x)", position)
  return digits and tonumber(digits, 16)
end

-- Each reader returns a value and the position after it, or nil, a position and a complaint.
local function read_escape(text, position)
  local letter = sub(text, position + 1, position + 1)
  if UNESCAPED[letter] then return UNESCAPED[letter], position + 2 end
  if letter ~= "u" then return nil, position, "invalid escape code" end
  local unit = code_unit(text, position)
  if unit and (unit < 0xD800 or unit > 0xDFFF) then return utf8(unit), position + 6 end
  local low = unit and unit < 0xDC00 and code_unit(text, position + 6)
  if low and low >= 0xDC00 and low <= 0xDFFF then
    return utf8(0x10000 + (unit - 0xD800) * 0x400 + low - 0xDC00), position + 12
  end
  return nil, position, "invalid unicode escape code"
end

local function read_string(text, position)
  local plain, after = match(text, '^"([^"\\%z]*)"()', position)
  if plain then return plain, after end
  local parts, complaint = {}, nil
  position = position + 1
  while true do
    parts[#parts + 1], position = match(text, '^([^"\\%z]*)()', position)
    local code = byte(text, position) or 0
    if code == QUOTE then return table.concat(parts), position + 1 end
    if code == 0 then return nil, position, "unexpected end of string" end
    parts[#parts + 1], position, complaint = read_escape(text, position)
    if complaint then return nil, position, complaint end
  end
end

-- What C's strtod takes beyond decimals, longest first.
local ODD_NUMBERS = {
  "^[-+]?0[xX]%x+", "^[-+]?[iI][nN][fF][iI][nN][iI][tT][yY]", "^[-+]?[iI][nN][fF]",
  "^[-+]?[nN][aA][nN]",
}

local function read_number(text, position, settings)
  local digits, after = match(text, "^(%-?[1-9]%d*)()[^.eE%d]", position)
  if digits then return tonumber(digits), after end
  local lenient = settings.decode_invalid
  if lenient and not find(text, "^%d[^xX]", position) then
    for _, pattern in ipairs(ODD_NUMBERS) do
      digits = match(text, pattern, position)
      if digits then return tonumber(digits), position + #digits end
    end
  end
  if not find(text, lenient and "^[-+%d]" or "^[-%d]", position) then
    return nil, position, "invalid token"
  end
  digits = match(text, "^[-+]?%d*%.?%d*", position)
  digits = digits .. (match(text, "^[eE][-+]?%d+", position + #digits) or "")
  local value = tonumber(digits)
  if not value or not lenient and find(text, "^%-?0[%dxX]", position) then
    return nil, position, "invalid number"
  end
  return value, position + #digits
end

local function read_scalar(text, position, code, settings)
  if code == QUOTE then return read_string(text, position) end
  local word = WORDS[code]
  if word and sub(text, position, position + #word - 1) == word then
    return word == "null" and settings.null or word == "true", position + #word
  end
  return read_number(text, position, settings)
end

local function unexpected(expected, text, position, settings)
  local code = byte(text, position) or 0
  local found = PUNCTUATION[code]
  if not found then
    local value, stop, complaint = read_scalar(text, position, code, settings)
    found, position = complaint or TOKEN_NAMES[type(value)], complaint and stop or position
  end
  errors.fail(("Expected %s but found %s at character %d"):format(expected, found, position))
end

local function read_value(text, position, depth, settings)
  local code
  code, position = peek(text, position)
  if code ~= OPEN_OBJECT and code ~= OPEN_ARRAY then
    local value, after = read_scalar(text, position, code, settings)
    if value == nil then unexpected("value", text, position, settings) end
    return value, after
  end
  if depth > settings.decode_depth then
    local complaint = "Found too many nested data structures (%d) at character %d"
    errors.fail(complaint:format(depth, position))
  end
  local is_object, result, key = code == OPEN_OBJECT, {}, 0
  local close = is_object and CLOSE_OBJECT or CLOSE_ARRAY
  code, position = peek(text, position + 1)
  if code == close then return result, position + 1 end
  while true do
    if is_object then
      local after
      key, after = match(text, '^"([^"\\%z]*)":()', position)
      if not key then
        code, position = peek(text, position)
        if code == QUOTE then key, after = read_string(text, position) end
        if not key then unexpected("object key string", text, position, settings) end
        code, position = peek(text, after)
        if code ~= COLON then unexpected("colon", text, position, settings) end
        after = position + 1
      end
      position = after
    else
      key = key + 1
    end
    result[key], position = read_value(text, position, depth + 1, settings)
    code, position = peek(text, position)
    if code == close then return result, position + 1 end
    if code ~= COMMA then
      local expected = is_object and "comma or object end" or "comma or array end"
      unexpected(expected, text, position, settings)
    end
    position = position + 1
  end
end

return function(text, settings)
  local first, second = byte(text, 1, 2)
  if second and (first == 0 or second == 0) then
    errors.fail("JSON parser does not support UTF-16 or UTF-32")
  end
  local value, after = read_value(text, 1, 1, settings)
  local code, position = peek(text, after)
  if code ~= 0 then unexpected("the end", text, position, settings) end
  return value
end
