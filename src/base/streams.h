#pragma once

// A file that is opened while standard input, output or error is closed takes its number, and with
// it all that the program prints. This puts /dev/null there for good, so that their use still
// fails.
void reserve_standard_streams(void);
