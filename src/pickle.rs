//! Reads a Python pickle as inert data: no class is looked up and nothing is called.
//!
//! PyTorch uses pickles for a distributed checkpoint's `.metadata` and for flight recorder dumps. The values are kept
//! in one flat table and refer to each other by index, so each opcode adds at most one value, and no input causes
//! recursion.
//!
//! serde-pickle cannot be used. `.metadata` has objects as dictionary keys and changes memoized values, and that crate
//! bounds neither its recursion nor its copying.

use std::collections::HashMap;

/// The index of a value in its [`Pickle`].
pub type Id = usize;

// These limits are far above what PyTorch writes. Together with the caller's limit on the file's size, they bound the
// memory that a damaged file can take.
const MAX_NESTING: usize = 256;
const MAX_STACK_HEIGHT: usize = 1 << 20;
const MAX_VALUES: usize = 1 << 26;

/// The error for a pickle that exceeds the limit on values. Unlike the other errors, it does not imply damage.
pub const TOO_LARGE: &str = "it has more values than trainctl reads";

#[derive(Debug)]
enum Value<'a> {
    Int(i64),
    /// A string or a byte string.
    Text(&'a [u8]),
    /// A dictionary, or an object, which is read as the dictionary of its attributes.
    Dict(Vec<(Id, Id)>),
    /// A tuple or a list.
    List(Vec<Id>),
    /// A value that trainctl has no use for, such as a float, a class or `None`.
    Other,
}

/// A parsed pickle. Start at `root`. Each accessor returns `None` if the value has another type.
#[derive(Debug)]
pub struct Pickle<'a> {
    values: Vec<Value<'a>>,
    pub root: Id,
}

impl<'a> Pickle<'a> {
    /// Parses `bytes`. An error is a clause that can follow the file's name.
    pub fn parse(bytes: &'a [u8]) -> Result<Self, String> {
        let mut unpickler =
            Unpickler { rest: bytes, values: vec![Value::Other, Value::List(Vec::new())], ..Unpickler::default() };
        match unpickler.run() {
            Some(root) => Ok(Self { values: unpickler.values, root }),
            None if unpickler.is_too_large() => Err(TOO_LARGE.to_owned()),
            None if !unpickler.is_within_limits() => Err("it is nested too deeply".to_owned()),
            None => Err(format!("it is cut short or damaged at byte {}", bytes.len() - unpickler.rest.len())),
        }
    }

    /// Returns the keys and values of a dictionary, or the attributes of an object.
    pub fn entries(&self, dict: Id) -> Option<&[(Id, Id)]> {
        match self.values.get(dict)? {
            Value::Dict(entries) => Some(entries),
            _ => None,
        }
    }

    /// Returns the items of a list or a tuple.
    pub fn items(&self, list: Id) -> Option<&[Id]> {
        match self.values.get(list)? {
            Value::List(items) => Some(items),
            _ => None,
        }
    }

    /// Returns an object's attribute, or a dictionary's value, by name. Only the first 64 entries are searched, so that
    /// a file in which many objects share one huge state stays cheap to read.
    pub fn attribute(&self, object: Id, name: &str) -> Option<Id> {
        self.entries(object)?
            .iter()
            .take(64)
            .find(|(key, _)| self.text(*key) == Some(name.as_bytes()))
            .map(|(_, value)| *value)
    }

    /// Returns the bytes of a string or a byte string.
    pub fn text(&self, id: Id) -> Option<&'a [u8]> {
        match self.values.get(id)? {
            Value::Text(text) => Some(text),
            _ => None,
        }
    }

    /// Returns an integer. A boolean is read as 0 or 1.
    pub fn int(&self, id: Id) -> Option<i64> {
        match self.values.get(id)? {
            Value::Int(number) => Some(*number),
            _ => None,
        }
    }
}

/// The first slot of the table, which all [`Value::Other`] values share.
const OTHER: Id = 0;
const EMPTY_TUPLE: Id = 1;

/// Pickle's stack machine. Its methods return `None` if the input is cut short or invalid.
#[derive(Default)]
struct Unpickler<'a> {
    /// The input that has not been read yet.
    rest: &'a [u8],
    values: Vec<Value<'a>>,
    stack: Vec<Id>,
    /// The height of the stack at each open `MARK`.
    marks: Vec<usize>,
    /// The number of entries in all dictionaries and lists together.
    entries: usize,
    /// The memo of protocol 4 and later, whose slots are filled in order.
    memo: Vec<Id>,
    /// The memo of older protocols, in which each opcode names its slot.
    named_memo: HashMap<usize, Id>,
}

impl<'a> Unpickler<'a> {
    fn is_too_large(&self) -> bool {
        self.values.len().max(self.memo.len()).max(self.named_memo.len()).max(self.entries) > MAX_VALUES
    }

    fn is_within_limits(&self) -> bool {
        self.marks.len() <= MAX_NESTING && self.stack.len() <= MAX_STACK_HEIGHT && !self.is_too_large()
    }

    /// Executes the opcodes up to `STOP`, and returns the root value.
    fn run(&mut self) -> Option<Id> {
        while self.is_within_limits() {
            match self.take(1)?[0] {
                opcode::STOP => return self.stack.pop(),
                code => self.execute(code)?,
            }
        }
        None
    }

    fn execute(&mut self, code: u8) -> Option<()> {
        match code {
            opcode::PROTO => self.skip(1)?,
            opcode::FRAME => self.skip(8)?,

            opcode::NONE | opcode::EMPTY_SET => self.push(Value::Other),
            opcode::NEWTRUE => self.push(Value::Int(1)),
            opcode::NEWFALSE => self.push(Value::Int(0)),
            opcode::BINFLOAT => {
                self.skip(8)?;
                self.push(Value::Other);
            }
            opcode::BININT1 => self.load_unsigned(1)?,
            opcode::BININT2 => self.load_unsigned(2)?,
            opcode::BININT => {
                let bytes = self.take(4)?;
                self.push(decode_signed(bytes));
            }
            opcode::LONG1 => self.load_long(1)?,
            opcode::LONG4 => self.load_long(4)?,
            opcode::SHORT_BINUNICODE | opcode::SHORT_BINBYTES | opcode::SHORT_BINSTRING => self.load_text(1)?,
            opcode::BINUNICODE | opcode::BINBYTES | opcode::BINSTRING => self.load_text(4)?,
            opcode::BINUNICODE8 | opcode::BINBYTES8 | opcode::BYTEARRAY8 => self.load_text(8)?,

            opcode::EMPTY_TUPLE => self.stack.push(EMPTY_TUPLE),
            opcode::EMPTY_LIST => self.push(Value::List(Vec::new())),
            opcode::EMPTY_DICT => self.push(Value::Dict(Vec::new())),
            opcode::TUPLE1..=opcode::TUPLE3 => {
                let items = self.pop(usize::from(code - opcode::TUPLE1) + 1)?;
                self.push_list(items);
            }
            opcode::TUPLE | opcode::LIST | opcode::FROZENSET => {
                let items = self.pop_to_mark()?;
                self.push_list(items);
            }
            opcode::APPEND => self.pop(1).and_then(|items| self.append(items))?,
            opcode::APPENDS => self.pop_to_mark().and_then(|items| self.append(items))?,
            opcode::SETITEM => self.pop(2).and_then(|items| self.set_items(&items))?,
            opcode::SETITEMS => self.pop_to_mark().and_then(|items| self.set_items(&items))?,

            opcode::GLOBAL => {
                self.skip_line()?; // the module
                self.skip_line()?; // the name
                self.push(Value::Other);
            }
            opcode::STACK_GLOBAL => self.replace_top(2, Value::Other)?,
            opcode::REDUCE => self.reduce()?,
            opcode::NEWOBJ => self.replace_top(2, Value::Dict(Vec::new()))?,
            opcode::NEWOBJ_EX => self.replace_top(3, Value::Dict(Vec::new()))?,
            opcode::BUILD => self.build()?,

            opcode::MARK => self.marks.push(self.stack.len()),
            opcode::ADDITEMS | opcode::POP_MARK => {
                self.pop_to_mark()?;
            }
            opcode::POP => {
                self.stack.pop()?;
            }
            opcode::MEMOIZE => self.memo.push(*self.stack.last()?),
            opcode::BINPUT => self.memo_put(1)?,
            opcode::LONG_BINPUT => self.memo_put(4)?,
            opcode::BINGET => self.memo_get(1)?,
            opcode::LONG_BINGET => self.memo_get(4)?,
            _ => return None,
        }
        Some(())
    }

    fn take(&mut self, count: usize) -> Option<&'a [u8]> {
        self.rest.split_off(..count)
    }

    fn skip(&mut self, count: usize) -> Option<()> {
        self.take(count).map(drop)
    }

    /// Reads a little-endian unsigned integer of `width` bytes.
    fn read_unsigned(&mut self, width: usize) -> Option<usize> {
        self.take(width)?.iter().rev().fold(0_u64, |number, byte| number << 8 | u64::from(*byte)).try_into().ok()
    }

    /// Reads a length of `width` bytes, and then that many bytes.
    fn read_with_length(&mut self, width: usize) -> Option<&'a [u8]> {
        let length = self.read_unsigned(width)?;
        self.take(length)
    }

    fn skip_line(&mut self) -> Option<()> {
        self.skip(memchr::memchr(b'\n', self.rest)? + 1)
    }

    fn load_unsigned(&mut self, width: usize) -> Option<()> {
        let number = self.read_unsigned(width)?.try_into().ok()?;
        self.push(Value::Int(number));
        Some(())
    }

    fn load_long(&mut self, length_width: usize) -> Option<()> {
        let bytes = self.read_with_length(length_width)?;
        self.push(decode_signed(bytes));
        Some(())
    }

    fn load_text(&mut self, length_width: usize) -> Option<()> {
        let text = self.read_with_length(length_width)?;
        self.push(Value::Text(text));
        Some(())
    }

    fn push(&mut self, value: Value<'a>) {
        if matches!(value, Value::Other) {
            self.stack.push(OTHER);
        } else {
            self.stack.push(self.values.len());
            self.values.push(value);
        }
    }

    /// Removes the top `count` values from the stack, and returns them in the order in which they were pushed.
    fn pop(&mut self, count: usize) -> Option<Vec<Id>> {
        Some(self.stack.split_off(self.stack.len().checked_sub(count)?))
    }

    /// Replaces the top `count` values of the stack with `value`.
    fn replace_top(&mut self, count: usize, value: Value<'a>) -> Option<()> {
        self.stack.truncate(self.stack.len().checked_sub(count)?);
        self.push(value);
        Some(())
    }

    fn push_list(&mut self, items: Vec<Id>) {
        self.entries += items.len();
        self.push(Value::List(items));
    }

    fn append(&mut self, items: Vec<Id>) -> Option<()> {
        if let Value::List(list) = &mut self.values[*self.stack.last()?] {
            self.entries += items.len();
            list.extend(items);
        }
        Some(())
    }

    /// Stands in for a call. A call whose only argument is a sequence, such as `torch.Size((2, 3))`, is read as that
    /// sequence. Any other call gives an object with no attributes yet.
    fn reduce(&mut self) -> Option<()> {
        match &self.values[*self.stack.last()?] {
            Value::List(arguments) if arguments.len() == 1 && matches!(self.values[arguments[0]], Value::List(_)) => {
                let sequence = arguments[0];
                self.pop(2)?;
                self.stack.push(sequence);
                Some(())
            }
            _ => self.replace_top(2, Value::Dict(Vec::new())),
        }
    }

    fn pop_to_mark(&mut self) -> Option<Vec<Id>> {
        let mark = self.marks.pop()?;
        self.pop(self.stack.len().checked_sub(mark)?)
    }

    fn set_items(&mut self, items: &[Id]) -> Option<()> {
        if let Value::Dict(entries) = &mut self.values[*self.stack.last()?] {
            self.entries += items.len() / 2;
            entries.extend(items.chunks_exact(2).map(|pair| (pair[0], pair[1])));
        }
        Some(())
    }

    /// Gives an object its attributes. The state is moved, because copying it would let a small file fill the memory.
    fn build(&mut self) -> Option<()> {
        let state = self.stack.pop()?;
        let object = *self.stack.last()?;
        if let (Value::Dict(_), Value::Dict(_)) = (&self.values[state], &self.values[object]) {
            self.values.swap(state, object);
        }
        Some(())
    }

    fn memo_put(&mut self, width: usize) -> Option<()> {
        let slot = self.read_unsigned(width)?;
        self.named_memo.insert(slot, *self.stack.last()?);
        Some(())
    }

    fn memo_get(&mut self, width: usize) -> Option<()> {
        let slot = self.read_unsigned(width)?;
        self.stack.push(*self.memo.get(slot).or(self.named_memo.get(&slot))?);
        Some(())
    }
}

/// Decodes a little-endian two's complement integer. One that is wider than 64 bits becomes [`Value::Other`].
fn decode_signed<'a>(bytes: &[u8]) -> Value<'a> {
    let is_negative = bytes.last().is_some_and(|top| top & 0x80 != 0);
    let mut wide = if is_negative { [0xff; 8] } else { [0; 8] };
    let Some(low) = wide.get_mut(..bytes.len()) else { return Value::Other };
    low.copy_from_slice(bytes);
    Value::Int(i64::from_le_bytes(wide))
}

/// The opcodes that are understood, under the names that Python's `pickle` module gives them.
mod opcode {
    pub const STOP: u8 = b'.';
    pub const PROTO: u8 = 0x80;
    pub const FRAME: u8 = 0x95;
    pub const NONE: u8 = b'N';
    pub const EMPTY_SET: u8 = 0x8f;
    pub const NEWTRUE: u8 = 0x88;
    pub const NEWFALSE: u8 = 0x89;
    pub const BINFLOAT: u8 = b'G';
    pub const BININT1: u8 = b'K';
    pub const BININT2: u8 = b'M';
    pub const BININT: u8 = b'J';
    pub const LONG1: u8 = 0x8a;
    pub const LONG4: u8 = 0x8b;
    pub const SHORT_BINUNICODE: u8 = 0x8c;
    pub const SHORT_BINBYTES: u8 = b'C';
    pub const SHORT_BINSTRING: u8 = b'U';
    pub const BINUNICODE: u8 = b'X';
    pub const BINBYTES: u8 = b'B';
    pub const BINSTRING: u8 = b'T';
    pub const BINUNICODE8: u8 = 0x8d;
    pub const BINBYTES8: u8 = 0x8e;
    pub const BYTEARRAY8: u8 = 0x96;
    pub const EMPTY_TUPLE: u8 = b')';
    pub const EMPTY_LIST: u8 = b']';
    pub const EMPTY_DICT: u8 = b'}';
    pub const TUPLE1: u8 = 0x85;
    pub const TUPLE3: u8 = 0x87;
    pub const TUPLE: u8 = b't';
    pub const LIST: u8 = b'l';
    pub const FROZENSET: u8 = 0x91;
    pub const APPEND: u8 = b'a';
    pub const APPENDS: u8 = b'e';
    pub const SETITEM: u8 = b's';
    pub const SETITEMS: u8 = b'u';
    pub const GLOBAL: u8 = b'c';
    pub const STACK_GLOBAL: u8 = 0x93;
    pub const REDUCE: u8 = b'R';
    pub const NEWOBJ: u8 = 0x81;
    pub const NEWOBJ_EX: u8 = 0x92;
    pub const BUILD: u8 = b'b';
    pub const MARK: u8 = b'(';
    pub const ADDITEMS: u8 = 0x90;
    pub const POP_MARK: u8 = b'1';
    pub const POP: u8 = b'0';
    pub const MEMOIZE: u8 = 0x94;
    pub const BINPUT: u8 = b'q';
    pub const LONG_BINPUT: u8 = b'r';
    pub const BINGET: u8 = b'h';
    pub const LONG_BINGET: u8 = b'j';
}
