"""GNU Make's jobserver, by which nested builds share one number of job slots. Nothing here blocks.

A pipe holds one byte, a *token*, for each free slot. Every member has one slot without a token, takes a token for each
further job, and writes it back afterwards. MAKEFLAGS names the pipe, either by the path of a FIFO or by two inherited
descriptors.
"""

from __future__ import annotations

import fcntl
import os
import stat

from ensue.errors import EnsueError

MOST_SLOTS = 4096  # Every pipe can hold this many bytes.

_TOKEN = b"+"
_ADDRESS_FLAGS = ("--jobserver-auth=", "--jobserver-fds=")  # The second is that of Make 4.1 and before.
_OWN_END = os.O_RDWR | os.O_NONBLOCK
# Where a program closes the inherited descriptors, the next one must not find files of its own under their numbers.
_FIRST_INHERITED = 100


class JobserverError(EnsueError):
    """MAKEFLAGS names a jobserver that cannot be joined."""


class Address:
    """Where a jobserver is: at the path `fifo`, or else behind the two `descriptors`."""

    def __init__(self, fifo: str = "", descriptors: tuple[int, ...] = ()) -> None:
        self.fifo = fifo
        self.descriptors = descriptors


class Jobserver:
    """This process's membership of a jobserver. It needs /proc, and raises OSError without that.

    Call `acquire` before each job and `release` after it. For a job to be a member too, give it `makeflags`, and let it
    inherit `descriptors` under the same numbers.
    """

    def __init__(self, pipe: str) -> None:
        # Opening the pipe anew gives an end that does not block, without changing that of the other members.
        self._own_end = os.open(pipe, _OWN_END)
        # Jobs get ends of their own, because Make changes whether a descriptor blocks for all who share it.
        self.descriptors = (_inheritable_end(pipe, os.O_RDONLY), _inheritable_end(pipe, os.O_WRONLY))
        self.slots_held = 0
        self._tokens: list[bytes] = []  # Make tells tokens apart, so each goes back as it came.

    def makeflags(self, others: str, slots: int) -> str:
        """Return MAKEFLAGS for a job. `others` is what the variable is to hold besides the jobserver.

        Make 4.3 stops with an error at a FIFO, and Ninja accepts nothing else, so both forms are given. Make reads
        flags only up to `--`, and takes the rest for variables. Ninja and Cargo read to the end, and use the last
        address. A path in /proc leaves nothing behind after a crash, and is no task's input.
        """
        words = _words(others)
        separator = words.index("--") if "--" in words else len(words)
        reading, writing = self.descriptors
        flags = [*words[:separator], f"-j{slots}", f"--jobserver-auth={reading},{writing}"]
        variables = [*words[separator + 1 :], f"--jobserver-auth=fifo:/proc/{os.getpid()}/fd/{self._own_end}"]
        text = " ".join([*flags, "--", *variables])
        # Makefiles look for letters such as `n` in the first word, so that word stays empty if there are none.
        return " " + text if text.startswith("-") else text

    def acquire(self) -> bool:
        """Take a slot, if one is free now."""
        if self.slots_held > 0:
            token = self._read(1)
            if not token:
                return False
            self._tokens.append(token)
        self.slots_held += 1
        return True

    def release(self) -> None:
        """Give back a slot. The one without a token goes last, since nobody else can use it."""
        assert self.slots_held > 0
        self.slots_held -= 1
        if self._tokens:
            os.write(self._own_end, self._tokens.pop())

    def close(self) -> None:
        """Give back all slots, and leave."""
        while self.slots_held:
            self.release()
        for descriptor in (self._own_end, *self.descriptors):
            os.close(descriptor)

    def _read(self, most: int) -> bytes:
        try:
            return os.read(self._own_end, most)
        except BlockingIOError:
            return b""


class OwnJobserver(Jobserver):
    """A new jobserver with so many slots, of which this process is the first member."""

    def __init__(self, slots: int) -> None:
        reading, writing = os.pipe()
        try:
            super().__init__(f"/proc/self/fd/{reading}")
        finally:
            os.close(reading)
            os.close(writing)
        self._all_tokens = _TOKEN * (min(slots, MOST_SLOTS) - 1)
        self._refill()

    def release(self) -> None:
        super().release()
        if self.slots_held == 0:
            self._refill()  # No job runs now, so a token that is missing was lost with a process that was killed.

    def _refill(self) -> None:
        while self._read(MOST_SLOTS):
            pass
        os.write(self._own_end, self._all_tokens)


def join(makeflags: str) -> Jobserver | None:
    """Join the jobserver that this value of MAKEFLAGS names, if it names one. Raises JobserverError."""
    address = parse_makeflags(makeflags)
    if address is None:
        return None
    if address.fifo:
        path = address.fifo
    else:
        _check_inherited_pipe(address.descriptors)
        path = f"/proc/self/fd/{address.descriptors[0]}"
    try:
        if not stat.S_ISFIFO(os.stat(path).st_mode):
            raise JobserverError(f"the jobserver {path} in MAKEFLAGS is not a FIFO")
        return Jobserver(path)
    except OSError as error:
        raise JobserverError(f"the jobserver {path} in MAKEFLAGS cannot be opened: {error.strerror}") from None


def gives_jobs(makeflags: str) -> bool:
    """Tell whether a value of MAKEFLAGS has a number of jobs of its own."""
    return any(word.startswith(("-j", "--jobs")) for word in _words(makeflags))


def parse_makeflags(makeflags: str) -> Address | None:
    """Return the jobserver that a value of MAKEFLAGS names last. Raises JobserverError."""
    addresses = _address_texts(makeflags)
    return _parse_address(addresses[-1]) if addresses else None


def _address_texts(makeflags: str) -> list[str]:
    return [_unescape(word).partition("=")[2] for word in _words(makeflags) if word.startswith(_ADDRESS_FLAGS)]


def _parse_address(text: str) -> Address | None:
    if text.startswith("fifo:") and text != "fifo:":
        return Address(fifo=text.removeprefix("fifo:"))
    try:
        reading, writing = map(int, text.split(","))
    except ValueError:
        raise JobserverError(f"MAKEFLAGS names the jobserver '{text}', which is neither fifo:PATH nor R,W") from None
    if reading < 0 or writing < 0:
        return None  # This is how Make says that the command may not use its jobserver.
    return Address(descriptors=(reading, writing))


def _inheritable_end(pipe: str, mode: int) -> int:
    opened = os.open(pipe, mode)
    try:
        return fcntl.fcntl(opened, fcntl.F_DUPFD, _FIRST_INHERITED)
    finally:
        os.close(opened)


def _check_inherited_pipe(descriptors: tuple[int, ...]) -> None:
    """Make closes the pipe for most commands but leaves MAKEFLAGS, so the numbers may by now mean other files."""
    try:
        reading, writing = map(os.fstat, descriptors)
        is_pipe = stat.S_ISFIFO(reading.st_mode) and os.path.samestat(reading, writing)
        # What Python opens itself is not inheritable.
        if is_pipe and all(map(os.get_inheritable, descriptors)):
            return
    except (OSError, OverflowError):
        pass
    raise JobserverError("the jobserver in MAKEFLAGS was not passed on; start the line in the Makefile with '+'")


def _words(makeflags: str) -> list[str]:
    """Split at the blanks that no backslash escapes. The words keep their backslashes."""
    words = [""]
    letters = iter(makeflags)
    for letter in letters:
        if letter in " \t":
            words.append("")
        elif letter == "\\":
            words[-1] += letter + next(letters, "")
        else:
            words[-1] += letter
    return [word for word in words if word]


def _unescape(word: str) -> str:
    return "\\".join(part.replace("\\", "") for part in word.split("\\\\"))
