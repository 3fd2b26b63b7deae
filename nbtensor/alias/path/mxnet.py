"""What `import mxnet` finds in a process that has inherited the alias. nbtensor then takes this module's place."""

import nbtensor

nbtensor.install_as_mxnet()
